"""How long it takes to get going."""

import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from benchmarks.measuring import Row, in_turns, seconds
from fssl.cli import main
from fssl_common.data.partition import deal
from fssl_common.data.sources import open_data
from fssl_common.settings.plan import Partition


def help_seconds(command, repeats):
    full = [Path(sys.executable).with_name(command[0]), *command[1:], "--help"]
    traced = subprocess.run(full, capture_output=True, text=True, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert traced.returncode == 0 and "torch" not in traced.stderr, command
    return in_turns(repeats, lambda: subprocess.run(full, capture_output=True, check=True))[0]


def load_shard(source):
    train = open_data(source).train
    train.load(32, deal(train.labels, Partition(shards=10), 0).shards[0])


def linked_files(folder, count):
    """Ten classes of links to a thousand pictures."""
    originals = [folder / "originals" / f"{number}.jpg" for number in range(1000)]
    for name in ("originals", *(f"links/{label}" for label in range(10))):
        (folder / name).mkdir(parents=True)
    for original in originals:
        Image.new("RGB", (224, 224)).save(original)
    for number in range(count):
        (folder / f"links/{number % 10}/{number}.jpg").symlink_to(originals[number % 1000].absolute())
    return str(folder / "links")


def listing(setup):
    many, few = (linked_files(setup.folder / "listing" / str(count), count) for count in (200_000, 20_000))
    longer, shorter = in_turns(setup.repeats, lambda: open_data(many), lambda: open_data(few))
    shutil.rmtree(setup.folder / "listing")
    return Row("listing 200,000 files", longer, "20,000 files", shorter, at_most=12)


def photos(setup):
    (folder := setup.folder / "photos").mkdir()
    for number in range(40):
        cells = np.random.default_rng(number).integers(256, size=(300, 400, 3), dtype=np.uint8)
        Image.fromarray(cells).resize((4000, 3000)).save(folder / f"{number}.jpg", quality=90)
    ours, loop = in_turns(
        setup.repeats,
        lambda: open_data(str(folder)).train.load(224),
        lambda: [Image.open(file).resize((224, 224)) for file in folder.iterdir()],
    )
    return Row("loading 40 photos of 12 megapixels", ours, "a loop over Pillow", loop)


def starts(setup):
    commands = [("fssl-server",), ("fssl-client",), ("fssl",), *(("fssl", name) for name in main.commands)]
    slowest = max(help_seconds(command, setup.repeats) for command in commands)
    yield Row(f"the slowest --help of {len(commands)}, no torch", slowest, "the limit", 0.3, at_most=1)
    yield listing(setup)
    yield photos(setup)
    if Path(setup.data).is_dir():
        cache, times = setup.folder / "cache", []
        with mock.patch.dict(os.environ, FSSL_CACHE=str(cache), FSSL_CACHE_IMAGES="1"):
            for _ in range(setup.repeats):
                times.append([seconds(lambda: load_shard(setup.data)) for _ in range(2)])
                shutil.rmtree(cache)
        first, second = map(statistics.median, zip(*times, strict=True))
        yield Row("loading a tenth of the data again", second, "the first time", first)
