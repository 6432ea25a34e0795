"""What a client keeps between rounds. With a folder, it survives a restart."""

import logging
from collections.abc import Callable
from pathlib import Path

from fssl_common.models.weights import Weights, read_weights, serialize
from fssl_common.runtime.files import PRIVATE_FILE, PRIVATE_FOLDER, write_atomically

log = logging.getLogger(__name__)


class Memory:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._kept = {path.stem: _copied(path) for path in folder.glob("*.safetensors")} if folder else {}

    def remember(self, name: str, make: Callable[[], Weights]) -> Weights:
        """What `make` gave the first time."""
        if name not in self._kept:
            self._keep(name, make())
        return self._kept[name]

    def before(self, round_number: int, name: str) -> Weights | None:
        """The last that was kept before this round, so that a round which is run again starts alike."""
        earlier = [number for number in self._rounds(name) if number < round_number]
        return self._kept[f"{name}-{max(earlier)}"] if earlier else None

    def keep_for(self, round_number: int, name: str, weights: Weights, history: bool = False) -> None:
        """Without `history`, only this and the one before it stay."""
        if (last := max(self._rounds(name), default=0)) > round_number:
            log.warning("Replacing what was kept of round %d: the run was rolled back, or is another one.", last)
        self._keep(f"{name}-{round_number}", weights)
        needed = sorted(number for number in self._rounds(name) if number <= round_number)[0 if history else -2 :]
        for number in set(self._rounds(name)) - set(needed):
            del self._kept[f"{name}-{number}"]
            if self._folder:
                (self._folder / f"{name}-{number}.safetensors").unlink(missing_ok=True)

    def _rounds(self, name: str) -> list[int]:
        return [int(number) for key in self._kept if (number := key.removeprefix(f"{name}-")).isdecimal()]

    def _keep(self, name: str, weights: Weights) -> None:
        self._kept[name] = weights
        if self._folder:
            self._folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
            write_atomically(self._folder / f"{name}.safetensors", serialize(weights), PRIVATE_FILE)


def _copied(path: Path) -> Weights:
    """Windows cannot replace or delete a file that is mapped."""
    return {name: tensor.clone() for name, tensor in read_weights(path).items()}
