"""The pictures in a list of files, decoded on demand and on one scale."""

import hashlib
import json
import logging
import math
import os
import threading
from array import array
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fssl_common.data.cache import FileCache
from fssl_common.data.decoders import each_decoded
from fssl_common.data.findings import Findings
from fssl_common.data.formats import TooLargeError, frames_of_each, may_be_deep, read_picture
from fssl_common.data.formats.raster import Raster
from fssl_common.data.images import Indices
from fssl_common.data.pictures import needs_scale, to_pixels
from fssl_common.data.scale import SAMPLED_PICTURES, SIXTEEN_BITS, Scale, Window, scale_of
from fssl_common.errors import DataError

log = logging.getLogger(__name__)

MAX_NAMED_FILES = 20
BYTES_AT_ONCE = 32 << 20
SAMPLED_BYTES = 512 << 20
_TRIED_PICTURES = 8 * SAMPLED_PICTURES
_FEWEST_SAMPLED = 8


class PictureFiles:
    """A file may hold several pictures, or none. Several threads may read at once."""

    def __init__(self, root: Path, paths: Sequence[str], window: Window | None, findings: Findings) -> None:
        self._root, self._paths, self._window, self._findings = root, paths, window, findings
        self._cache, self._scaling = FileCache(root, paths), threading.Lock()
        counts, frames = array("q"), array("q")
        for found in frames_of_each(paths):
            frames.extend(found)
            counts.append(len(found))
        if empty := counts.count(0):
            findings.skipped["DICOM without pixels, such as a report or an index"] += empty
            log.info("Skipped %d DICOM files in %s that hold no pixels.", empty, root)
        self.file_of: Indices = np.repeat(np.arange(len(paths)), np.array(counts, np.int64))
        """Each picture's place in `paths`."""
        self._frame_of = frames

    def read(self, indices: Indices, size: int) -> Iterator[NDArray[np.uint8]]:
        corrupt: dict[str, None] = {}
        step = max(1, BYTES_AT_ONCE // (3 * size * size))
        for start in range(0, len(indices), step):
            wanted = np.asarray(indices[start : start + step]).tolist()
            # In the order of the files, so that a packed volume is unpacked once for all its slices.
            pixels = self._pixels(sorted(set(wanted)), size, corrupt)
            if len(corrupt) == MAX_NAMED_FILES:
                break
            if not corrupt:
                yield from (pixels[index] for index in wanted)
        if corrupt:
            raise DataError("\n".join(corrupt))

    def fingerprint(self, tables: Sequence[Path]) -> str:
        """Of names and content, so that a copy on another machine has the same."""
        digest, prefix = hashlib.sha256(), len(str(self._root))
        with self._cache.opened("sha256") as known:
            for path in [*(self._paths[file] for file in np.unique(self.file_of)), *map(str, tables)]:
                if (content := known.get(path)) is None:
                    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (pathlib is slow on 50,000 files)
                        content = hashlib.file_digest(file, "sha256").digest()
                    known.put(path, content)
                digest.update(os.fsencode(path[prefix:]) + content)
        return digest.hexdigest()

    def _pixels(self, indices: list[int], size: int, corrupt: dict[str, None]) -> dict[int, NDArray[np.uint8]]:
        def attempt(place: tuple[str, int]) -> tuple[NDArray[np.uint8], str | None] | str:
            try:
                return self._decode(*place, size)
            except TooLargeError:
                raise
            except DataError as error:
                return str(error)

        found, missing = {}, {}
        with self._cache.opened(f"pixels {size}") as known:
            for index in indices:
                place = self._paths[self.file_of[index]], self._frame_of[index]
                shown, _, content = (known.get(*place) or b"").partition(b"\n")
                if shown and shown == self._how_shown(json.loads(shown)[0]):
                    found[index] = np.frombuffer(content, np.uint8).reshape(3, size, size)
                else:
                    missing[index] = place
            with closing(each_decoded(attempt, list(missing.values()))) as outcomes:
                for (index, (path, frame)), outcome in zip(missing.items(), outcomes, strict=True):
                    if isinstance(outcome, str):
                        corrupt[outcome] = None
                        if len(corrupt) == MAX_NAMED_FILES:
                            break
                        continue
                    found[index], kind = outcome
                    if known.usable:
                        known.put(path, self._how_shown(kind) + b"\n" + found[index].tobytes(), frame)
        return found

    def _how_shown(self, kind: str | None) -> bytes:
        """A kept copy is stale once the scale has moved, which a change in any other file can cause."""
        return json.dumps([kind, self._window_of(kind) if kind else self._window]).encode()

    def _decode(self, path: str, frame: int, size: int) -> tuple[NDArray[np.uint8], str | None]:
        """The pixels, and the kind of scale that they needed."""
        try:
            picture = read_picture(path, frame)
            if not isinstance(picture, Raster) or not (needs_scale(picture) or (picture.deep and self._window)):
                return to_pixels(picture, size), None
            kind = picture.kind
            if kind not in self._findings.scales and picture.values.nbytes > BYTES_AT_ONCE:
                del picture  # The sample needs its room.
                self._window_of(kind)
                picture = read_picture(path, frame)
            return to_pixels(picture, size, self._window_of(kind)), kind
        except MemoryError:
            raise TooLargeError.of(path) from None

    def _window_of(self, kind: str) -> Window:
        with self._scaling:
            if kind not in self._findings.scales:
                scale = Scale(self._window) if self._window else scale_of(self._sample(kind))
                if scale is None:
                    scale = Scale((0, 1) if kind == "floats" else SIXTEEN_BITS)
                    self._findings.warn(
                        f"A sample of {self._root} shows no range for its {kind}, so they are shown from "
                        f"{scale.window[0]} to {scale.window[1]}. Set model.window to choose the range."
                    )
                self._findings.add_scale(kind, scale)
            return self._findings.scales[kind].window

    def _sample(self, kind: str) -> Iterator[Raster]:
        """The same pictures whichever were asked for, and a limited amount of them."""
        found = spent = 0
        for tried, (path, frame, file_bytes) in enumerate(self._candidates()):
            enough = found == SAMPLED_PICTURES or (spent > SAMPLED_BYTES and tried >= _FEWEST_SAMPLED)
            if enough or tried == _TRIED_PICTURES:
                return
            try:
                picture = read_picture(path, frame)
            except TooLargeError:  # Leaving it out would make the scale depend on the machine.
                raise
            except DataError:  # It is named when it is asked for.
                continue
            spent += file_bytes + (picture.values.nbytes if isinstance(picture, Raster) else math.prod(picture.size))
            if isinstance(picture, Raster) and needs_scale(picture) and picture.kind == kind:
                found += 1
                yield picture
            del picture

    def _candidates(self) -> Iterator[tuple[str, int, int]]:
        """A few frames of each file that may be deep, in a fixed random order. With each, the bytes to unpack."""
        files, starts, counts = np.unique(self.file_of, return_index=True, return_counts=True)
        most = max(_FEWEST_SAMPLED, SAMPLED_PICTURES // len(files))
        # The stream of RandomState is the same in every release of NumPy.
        for place in np.random.RandomState(0).permutation(len(files)):
            path, count = self._paths[files[place]], int(counts[place])
            if may_be_deep(path):
                taken, unpacked = min(most, count), Path(path).stat().st_size * path.lower().endswith(".gz")
                for number in range(taken):
                    index = starts[place] + (2 * number + 1) * count // (2 * taken)
                    yield path, self._frame_of[index], unpacked if number == 0 else 0
