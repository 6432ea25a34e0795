"""Telling a model's name on the hub from a file's."""

import re
from pathlib import Path

HUB_OWNER = "timm/"
TORCH_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".tar")
MODEL_SUFFIXES = (".safetensors", *TORCH_SUFFIXES)


def is_hub_name(path: Path) -> bool:
    """Such as timm/resnet18.a1_in1k. A mistyped file name must not be sent to the hub."""
    looks_so = re.fullmatch(rf"{HUB_OWNER}[\w.-]+", path.as_posix()) and path.suffix not in MODEL_SUFFIXES
    return bool(looks_so) and not path.exists()
