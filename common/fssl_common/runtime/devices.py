"""Where tensors live, and how many cores work on them."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import torch

from fssl_common.errors import SettingsError


def pick_device(name: str, threads: int | None = None) -> torch.device:
    """Resolves auto, cpu or cuda, and sets this process's thread count if one is given."""
    if threads:
        torch.set_num_threads(threads)
    if name == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        torch.backends.cudnn.benchmark = True  # A run has few shapes, and thousands of steps with each.
        return torch.device("cuda")
    if name == "cuda":
        raise SettingsError("The device is set to cuda, but PyTorch finds no CUDA GPU. Use --device cpu.")
    return torch.device("cpu")


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"cuda ({torch.cuda.get_device_name(device)})"
    return f"cpu (threads: {torch.get_num_threads()})"


def hardware(device: torch.device) -> dict[str, str | int]:
    """What a measured figure is stated with."""
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "device": describe(device),
        "processor": named[1] if named else platform.machine(),
        "cores": usable_cores(),
        "system": platform.system(),
        "python": platform.python_version(),
        **{package: version(package) for package in ("fssl", "torch")},
    }


def mixed_precision(device: torch.device) -> torch.autocast:
    """bfloat16 on GPUs that have it. It needs no loss scaling, and so no host sync."""
    enabled = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)


def generator(device: torch.device, seed: int) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
