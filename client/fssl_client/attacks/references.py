"""Reference images: what stamped images are made to look like."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from fssl_client.settings import AttackSettings
from fssl_common.data.arrays import open_npz
from fssl_common.data.images import UNLABELLED, DataSet, Examples
from fssl_common.data.pictures import open_picture, to_pixels
from fssl_common.errors import DataError, SettingsError
from fssl_common.models.network import Network

NEIGHBOURS = 50


def read_reference(path: Path, size: int, most: int = 1) -> tuple[Tensor, str | None]:
    """The file's first images as (N, 3, size, size), and their class if it names one."""
    if path.suffix.lower() != ".npz":
        return torch.from_numpy(to_pixels(open_picture(path), size))[None], None
    data = open_npz(path)
    first = data.train.load(size)[:most]
    return first.images, None if first.labels[0] == UNLABELLED else data.classes[int(first.labels[0])]


def target_label(data: DataSet, attack: AttackSettings) -> int:
    """By default the reference's class, or else the last one, which is UNLABELLED in data without classes."""
    target = attack.target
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
