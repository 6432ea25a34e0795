"""Where tensors live."""

import errno
import logging
import platform
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch

from fssl_common.errors import SettingsError
from fssl_common.runtime.limits import usable_cores

log = logging.getLogger(__name__)


def pick_device(name: str, threads: int | None = None) -> torch.device:
    """Resolves auto, cpu, cuda or cuda:N, and sets this process's thread count."""
    torch.set_num_threads(threads or min(torch.get_num_threads(), usable_cores()))
    device = usable_devices(name)[0]
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True  # A run has few shapes, and thousands of steps with each.
    return device


def usable_devices(name: str) -> list[torch.device]:
    """All that the name allows. For `auto` those are the GPUs that work, or else the CPU."""
    count = 0 if name == "cpu" or not torch.cuda.is_available() else torch.cuda.device_count()
    indices = [index for index in range(count) if name in ("auto", "cuda", f"cuda:{index}")]
    if usable := [torch.device("cuda", index) for index in indices if _has_kernels(index)]:
        return usable
    if name in ("auto", "cpu"):
        return [torch.device("cpu")]
    if indices:
        raise SettingsError(f"The device is set to {name}, but {_lack_of_kernels(indices[0])}")
    found = f"only cuda:0 to cuda:{count - 1}" if count else "no CUDA GPU"
    raise SettingsError(f"The device is set to {name}, but PyTorch finds {found}. Use --device cpu.")


@cache
def _has_kernels(index: int) -> bool:
    """By the build's own list, since trying a kernel would take memory on every GPU."""
    with warnings.catch_warnings(action="ignore"):
        card, built = torch.cuda.get_device_capability(index), " ".join(torch.cuda.get_arch_list())
    targets = [(form, divmod(int(number), 10)) for form, number in re.findall(r"(sm|compute)_(\d+)", built)]
    # A binary runs on the later cards of its own generation, and PTX on all later cards. ROCm lists neither.
    if not targets or any(card >= target and (form == "compute" or card[0] == target[0]) for form, target in targets):
        return True
    log.warning("Passing over cuda:%d, as %s", index, _lack_of_kernels(index))
    return False


def _lack_of_kernels(index: int) -> str:
    return (
        f"PyTorch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)}. "
        "Install a build that has: cu130 for new cards, or cu126 for those older than Turing."
    )


def release(device: torch.device) -> None:
    """Hands cached memory back, for the other processes on a GPU."""
    if device.type == "cuda":
        torch.cuda.empty_cache()


def is_shortage(error: BaseException) -> bool:
    """Whether the machine failed, and not the work: it ran out of memory or files, or its GPU gave up."""
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
        return True
    if isinstance(error, OSError):
        return error.errno in (errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EIO)
    signs = r"allocate memory|out of memory|bad_alloc|unable to (open|mmap)|CUDA (driver )?error|CUDNN_STATUS"
    return isinstance(error, RuntimeError) and re.search(signs, str(error)) is not None


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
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


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    # Every processor with AMX has this too.
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def generator(device: torch.device, seed: int) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)


_global_generator = threading.RLock()


@contextmanager
def seeded_layers(seed: int) -> Iterator[None]:
    """Layers draw their first weights from PyTorch's global generator, which threads share. It is left as it was."""
    with _global_generator, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
