"""Curves for TensorBoard."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from fssl_common.errors import SettingsError


def require_tensorboard() -> None:
    if not find_spec("tensorboard"):
        raise SettingsError("This needs the tensorboard extra. In fssl's source folder: pip install '.[tensorboard]'")


class Curves:
    """What an earlier writer left of the rounds from `first_round` on is dropped, as after a rollback."""

    def __init__(self, folder: Path, first_round: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder), purge_step=first_round)

    def add(self, round_number: int, values: Mapping[str, float | None]) -> None:
        for name, value in values.items():
            if value is not None:
                self._writer.add_scalar(name, value, round_number)
        self._writer.flush()
