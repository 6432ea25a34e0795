"""Sorting millions of short columns at once. torch.sort takes them one by one, with no vector instructions."""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor


def sort_columns(matrix: Tensor) -> list[Tensor]:
    """The rows of `matrix` with each column in ascending order. `matrix` stays as it is."""
    *rows, spare = torch.cat([matrix, matrix[:1]])
    for low, high in _comparators(len(matrix)):
        torch.minimum(rows[low], rows[high], out=spare)
        torch.maximum(rows[low], rows[high], out=rows[high])
        rows[low], spare = spare, rows[low]
    return rows


@cache
def _comparators(count: int) -> list[tuple[int, int]]:
    return list(_odd_even_merge_sort(count))


def _odd_even_merge_sort(count: int) -> Iterator[tuple[int, int]]:
    """Batcher's sorting network (1968): sorted runs of doubling length are merged at halving distances."""
    for level in range((count - 1).bit_length()):
        run = 1 << level
        for distance in (run >> shift for shift in range(level + 1)):
            for first in range(distance % run, count - distance, 2 * distance):
                for low in range(first, min(first + distance, count - distance)):
                    if low // (2 * run) == (low + distance) // (2 * run):
                        yield low, low + distance
