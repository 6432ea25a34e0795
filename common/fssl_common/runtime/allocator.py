"""Settings of glibc's allocator. Elsewhere they do nothing."""

import ctypes
import platform

TRIM_THRESHOLD, TOP_PAD, MMAP_THRESHOLD, MMAP_MAX, ARENA_MAX = -1, -2, -3, -4, -8


def reuse_freed_memory() -> None:
    """For clients. glibc returns activations and model files to the kernel, and the next use faults them in again."""
    _set({TRIM_THRESHOLD: 256 << 20, TOP_PAD: 64 << 20, MMAP_MAX: 0})


def share_one_heap() -> None:
    """For the server, where each thread would keep a heap as large as its busiest moment. Models stay out of it."""
    _set({ARENA_MAX: 1, MMAP_THRESHOLD: 32 << 20, TRIM_THRESHOLD: 64 << 20})


def return_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _set(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
