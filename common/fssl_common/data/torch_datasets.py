"""A `torch.utils.data.Dataset` as a data set. Its items are pictures, or pairs of a picture and a label."""

import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from fssl_common.data.classes import in_numeric_order
from fssl_common.data.images import UNLABELLED, DataSet, Indices, Split
from fssl_common.data.pictures import to_pixels
from fssl_common.errors import DataError

# Resizing a float picture can carry a value a little past 0..1.
OVERSHOOT = 0.25


def open_dataset(dataset: Any, labelled: bool) -> DataSet:
    """Labels are read only if they are needed, since that may decode every picture."""
    name = f"the {type(dataset).__name__}"
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise DataError(f"Give a path, or a Dataset with __len__ and __getitem__, which {name} lacks.")

    one_at_a_time = threading.Lock()

    def read(indices: Indices, size: int) -> Iterator[NDArray[np.uint8]]:
        for index in indices.tolist():
            with one_at_a_time:  # A Dataset need not be safe for threads.
                item = dataset[index]
            yield to_pixels(_picture(_parts(item)[0], f"Item {index} of {name}"), size)

    names = _class_names(dataset) if labelled else [None] * len(dataset)
    classes = in_numeric_order(name for name in set(names) if name is not None)
    labels = {None: UNLABELLED} | {name: label for label, name in enumerate(classes)}
    return DataSet(name, classes, Split(np.array([labels[n] for n in names], np.int64), read), None, lambda: name)


def _parts(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        return item.get("image"), item.get("label")
    picture, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
    return picture, label


def _class_names(dataset: Any) -> list[str | None]:
    """A number stands for that place in the Dataset's `classes`, as in torchvision's."""
    labels = (_parts(dataset[index])[1] for index in range(len(dataset)))
    plain = [label.item() if hasattr(label, "item") else label for label in labels]
    known = dict(enumerate(getattr(dataset, "classes", ())))
    return [None if label in (None, UNLABELLED) else str(known.get(label, label)) for label in plain]


def _picture(value: Any, what: str) -> Image.Image:
    if isinstance(value, Image.Image):
        return value
    if not isinstance(value, torch.Tensor | np.ndarray):
        raise DataError(f"{what} is a {type(value).__name__}, and no PIL image, tensor or array.")
    pixels = value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else value
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3) and pixels.shape[2] not in (1, 3):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 2 and pixels.shape[2:] not in ((1,), (3,), (4,)):
        raise DataError(f"{what} has the shape {tuple(value.shape)}, and not C x H x W, H x W x C or H x W.")
    if pixels.dtype != np.uint8:
        if pixels.dtype.kind != "f" or not -OVERSHOOT <= pixels.min() <= pixels.max() <= 1 + OVERSHOOT:
            raise DataError(
                f"{what} has values from {pixels.min():g} to {pixels.max():g}. Give uint8, or floats from 0 to 1, "
                "and leave out Normalize: the network does that itself."
            )
        pixels = (pixels.clip(0, 1) * 255).round().astype(np.uint8)
    return Image.fromarray(pixels.squeeze(2) if pixels.shape[2:] == (1,) else pixels)
