"""What an attacker keeps between rounds. With a folder, it survives a restart."""

import logging
from collections.abc import Callable
from pathlib import Path

from fssl_common.models.weights import Weights, read_weights, serialize
from fssl_common.runtime.files import write_atomically

log = logging.getLogger(__name__)

OWN_MODEL = "own-model-"


class Memory:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._kept = {path.stem: read_weights(path) for path in folder.glob("*.safetensors")} if folder else {}

    def remember(self, name: str, make: Callable[[], Weights]) -> Weights:
        """What `make` gave the first time."""
        if name not in self._kept:
            self._keep(name, make())
        return self._kept[name]

    def own_model(self, round_number: int) -> Weights | None:
        """The last one from before this round, so that a round which is run again starts alike."""
        earlier = [number for number in self._own_rounds() if number < round_number]
        return self._kept[f"{OWN_MODEL}{max(earlier)}"] if earlier else None

    def keep_own_model(self, round_number: int, weights: Weights) -> None:
        if (last := max(self._own_rounds(), default=0)) > round_number:
            log.warning("Replacing an own model of round %d: the run was rolled back, or is another one.", last)
        self._keep(f"{OWN_MODEL}{round_number}", weights)
        needed = sorted(number for number in self._own_rounds() if number <= round_number)[-2:]
        for number in set(self._own_rounds()) - set(needed):
            del self._kept[f"{OWN_MODEL}{number}"]
            if self._folder:
                (self._folder / f"{OWN_MODEL}{number}.safetensors").unlink(missing_ok=True)

    def _own_rounds(self) -> list[int]:
        return [int(number) for name in self._kept if (number := name.removeprefix(OWN_MODEL)).isdecimal()]

    def _keep(self, name: str, weights: Weights) -> None:
        self._kept[name] = weights
        if self._folder:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self._folder / f"{name}.safetensors", serialize(weights))
