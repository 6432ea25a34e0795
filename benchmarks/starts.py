"""How long it takes to get going."""

import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from unittest import mock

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


def starts(setup):
    commands = [("fssl-server",), ("fssl-client",), ("fssl",), *(("fssl", name) for name in main.commands)]
    slowest = max(help_seconds(command, setup.repeats) for command in commands)
    yield Row(f"the slowest --help of {len(commands)}, no torch", slowest, "the limit", 0.3, at_most=1)
    if Path(setup.data).is_dir():
        cache, times = setup.folder / "cache", []
        with mock.patch.dict(os.environ, FSSL_CACHE=str(cache)):
            for _ in range(setup.repeats):
                times.append([seconds(lambda: load_shard(setup.data)) for _ in range(2)])
                shutil.rmtree(cache)
        first, second = map(statistics.median, zip(*times, strict=True))
        yield Row("loading a tenth of the data again", second, "the first time", first)
