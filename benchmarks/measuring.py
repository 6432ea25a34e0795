"""What the benchmarks share."""

import contextlib
import os
import statistics
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

PEER_SCRIPTS = Path(__file__).with_name("peers")
# No peer may call home.
OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "LIGHTLY_DID_VERSION_CHECK": "True",
    "no_grpc_proxy": "127.0.0.1",
}


@dataclass(frozen=True)
class Setup:
    data: str
    repeats: int
    folder: Path


@dataclass(frozen=True)
class Row:
    work: str
    ours: float
    against: str
    theirs: float
    unit: str = "s"
    at_most: float | None = None
    """The target for ours over theirs."""

    def cells(self):
        ratio = self.ours / self.theirs
        target = None if self.at_most is None else f"{self.at_most:g}: {'met' if ratio <= self.at_most else 'MISSED'}"
        ours, theirs = (f"{float(f'{value:.3g}'):g} {self.unit}" for value in (self.ours, self.theirs))
        return [self.work, ours, self.against, theirs, f"{ratio:.2f}", target]


def peer_python(name):
    python = Path(__file__).parents[1] / f".venv-{name}/bin/python"
    if not python.exists():
        raise SystemExit(f"{python} does not exist. `make .venv-{name}/.installed` installs it.")
    return python


def write_pictures(examples, folder):
    """As JPEG files, in a folder for each class."""
    for number, (image, label) in enumerate(zip(examples.images, examples.labels.tolist(), strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(folder / f"{label}/{number}.jpg", quality=95)
    return folder


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def in_turns(repeats, *works):
    """Each one's median. Taking turns spreads the machine's moods over all of them."""
    times = [[seconds(work) for work in works] for _ in range(repeats)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


@contextlib.contextmanager
def processes():
    """Gives a function that starts one. None outlives the block."""
    started = []

    def start(*command, **options):
        environment = os.environ | OFFLINE
        started.append(subprocess.Popen(list(map(str, command)), env=environment, text=True, **options))
        return started[-1]

    try:
        yield start
    finally:
        for process in started:
            process.kill()
            process.wait()


class Peaks:
    """A process's peak memory in MB, from Linux's /proc: in all, and without mapped files (sampled)."""

    def __init__(self, process):
        self.resident = self.anonymous = 0.0
        threading.Thread(target=self._watch, args=[process.pid], daemon=True).start()

    def _watch(self, pid):
        with contextlib.suppress(OSError, KeyError):  # The process has ended.
            while True:
                status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
                self.resident, anonymous = (int(status[key].split()[0]) * 1024 / 1e6 for key in ("VmHWM", "RssAnon"))
                self.anonymous = max(self.anonymous, anonymous)
                time.sleep(0.02)
