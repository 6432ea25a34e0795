"""Flower's programs, from its own environment, with fssl and PyTorch behind it on the path."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.parties import free_address, wait_until

ROOT = Path(__file__).parents[2]
FLOWER = ROOT / ".venv-flower"


def environment(home):
    paths = [*FLOWER.glob("lib/*/site-packages"), *(path for path in sys.path if "-packages" in path)]
    paths += [ROOT / folder for folder in (".", "api", "server", "client", "lab", "common")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PATH": f"{FLOWER / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "FLWR_HOME": str(home),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "OMP_NUM_THREADS": "1",
    }


def run(home, program, *arguments, timeout=300):
    command = [FLOWER / "bin" / program, *arguments]
    done = subprocess.run(command, env=environment(home), capture_output=True, text=True, timeout=timeout, cwd=home)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@contextmanager
def _running(home, name, program, *arguments):
    (home / name).mkdir()
    with (home / name / "log").open("w") as log:
        command = [FLOWER / "bin" / program, "--insecure", *arguments]
        process = psutil.Popen(command, env=environment(home / name), stdout=log, stderr=log, cwd=home)
    try:
        yield
    finally:
        for each in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


@contextmanager
def deployment(home, node_configs):
    """A SuperLink and its SuperNodes on loopback, which `flwr run` knows as `here`."""
    link = free_address()
    (home / "config.toml").write_text(
        f'[superlink]\ndefault = "here"\n[superlink.here]\naddress = "{link}"\ninsecure = true\n'
    )
    with ExitStack() as stack:
        port = ["--port", link.partition(":")[2]]
        stack.enter_context(
            _running(home, "link", "flower-superlink", *port, "--disable-runtime-dependency-installation")
        )
        wait_until(lambda: _listens(link))
        for number, config in enumerate(node_configs):
            own = ["--port", free_address().partition(":")[2], "--node-config", config]
            stack.enter_context(_running(home, f"node-{number}", "flower-supernode", "--superlink", link, *own))
        yield


def _listens(address):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", int(address.partition(":")[2])))
