"""Examples that do not fit in memory. They are decoded a few batches ahead of the training."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from fssl_common.data.decoders import decoders, start_no_decoders
from fssl_common.data.images import MAX_LOADED_BYTES, Examples, Split


class Stream(Examples):
    """It gives the same batches as the loaded split would."""

    _split: Split
    _size: int

    def __init__(self, split: Split, size: int, device: torch.device | None = None) -> None:
        vars(self).update(_split=split, _size=size, labels=torch.from_numpy(split.labels).to(device))

    def __repr__(self) -> str:
        return f"Stream({len(self)} images)"

    @property
    def images(self) -> Tensor:
        """All of them at once, within the limit of what a party may load."""
        return self[:].images

    def __getitem__(self, index: Tensor | slice) -> Examples:
        rows = torch.arange(len(self))[index.cpu() if isinstance(index, Tensor) else index]
        return self._decoded(rows).to(self.labels.device)

    def to(self, device: torch.device) -> "Stream":
        return Stream(self._split, self._size, device)

    def in_batches(self, batches: Sequence[Tensor]) -> Iterator[Examples]:
        # On a CPU the training needs the cores, and takes far longer than one thread's decoding.
        threads = 1 if self.labels.device.type == "cpu" else decoders()
        on_cpu = torch.cat(list(batches)).cpu().split([len(batch) for batch in batches])
        pool = ThreadPoolExecutor(threads, initializer=start_no_decoders)
        try:
            ahead = deque(pool.submit(self._decoded, rows) for rows in on_cpu[: threads + 1])
            for place in range(threads + 1, len(on_cpu) + threads + 1):
                batch = ahead.popleft().result()
                ahead.extend(pool.submit(self._decoded, rows) for rows in on_cpu[place : place + 1])
                yield batch.to(self.labels.device)
        finally:
            pool.shutdown(cancel_futures=True)

    def _decoded(self, rows: Tensor) -> Examples:
        return self._split.load(self._size, rows.numpy())


def load_or_stream(split: Split, size: int, most_bytes: float) -> Examples:
    if len(split) * 3 * size * size <= min(most_bytes, MAX_LOADED_BYTES):
        return split.load(size)
    split.refuse_blank(size)
    return Stream(split, size)
