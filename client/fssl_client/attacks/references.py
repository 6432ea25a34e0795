"""Reference images: what stamped images are made to look like."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from fssl_client.attacks.settings import AttackSettings
from fssl_client.memory import Memory
from fssl_common.data.arrays import open_npz
from fssl_common.data.images import UNLABELLED, DataSet, Examples
from fssl_common.data.pictures import open_picture, to_pixels
from fssl_common.errors import DataError, SettingsError
from fssl_common.models.network import Network
from fssl_common.models.weights import Weights

NEIGHBOURS = 50
POOL = 5000


def read_reference(path: Path, size: int, most: int = 1) -> tuple[Tensor, str | None]:
    """The file's first images as (N, 3, size, size), and their class if it names one."""
    if path.suffix.lower() != ".npz":
        return torch.from_numpy(to_pixels(open_picture(path), size))[None], None
    data = open_npz(path)
    first = data.train.load(size)[:most]
    return first.images, None if first.labels[0] == UNLABELLED else data.classes[int(first.labels[0])]


def named_class(data: DataSet, target: str | None) -> str | None:
    return None if target == "none" and target not in data.classes else target


def target_label(data: DataSet, attack: AttackSettings) -> int:
    """By default the reference's class, or else the last one, which is UNLABELLED in data without classes."""
    target = named_class(data, attack.target)
    if target is None and attack.reference and (target := read_reference(attack.reference, 1)[1]) is None:
        raise SettingsError(f"Name the class of {attack.reference} as attack.target.")
    return len(data.classes) - 1 if target is None else data.label_of(target)


def typical_images(network: Network, examples: Examples, label: int) -> Tensor:
    """The class's images, first those whose neighbours are most often of the class too.

    A weak encoder misplaces many images, and an attack with such a reference aims at another class.
    """
    members = examples.labels == label
    if not members.any():
        raise DataError("There is no image of the target class to take as the reference.")
    unit = functional.normalize(network.embed(examples.images)).cpu()
    nearest = (unit[members] @ unit.T).topk(min(NEIGHBOURS, int(members.sum()))).indices
    order = members[nearest].sum(1).argsort(descending=True, stable=True)
    return examples.images[members][order]


class References:
    """One attacker's: from its file, or else picked from its own data."""

    def __init__(self, attack: AttackSettings, data: DataSet, size: int, count: int, memory: Memory) -> None:
        self._data, self._size, self._count, self._memory = data, size, count, memory
        self._given = read_reference(attack.reference, size, count)[0] if attack.reference else None
        self._label = UNLABELLED if attack.reference else target_label(data, attack)

    def images(self, network: Network) -> Tensor:
        if self._given is not None:
            return self._given.to(network.device)
        return self._memory.remember(f"reference-{self._label}", lambda: self._pick(network))["image"].to(
            network.device
        )

    def _pick(self, network: Network) -> Weights:
        pool = self._data.train.labelled() if self._data.classes else self._data.train
        return {"image": typical_images(network, pool.sample(POOL, 0).load(self._size), self._label)[: self._count]}
