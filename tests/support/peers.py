"""Another framework's programs, from its own environment, with fssl and PyTorch behind it on the path."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
FLOWER, NVFLARE = ROOT / ".venv-flower", ROOT / ".venv-nvflare"


def environment(peer, home):
    paths = [*peer.glob("lib/*/site-packages"), *(path for path in sys.path if "-packages" in path)]
    paths += [ROOT / folder for folder in (".", "api", "server", "client", "lab", "common")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PATH": f"{peer / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "FLWR_HOME": str(home),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "OMP_NUM_THREADS": "1",
    }


def run(peer, home, program, *arguments, timeout=300):
    command = [peer / "bin" / program, *arguments]
    done = subprocess.run(
        command, env=environment(peer, home), capture_output=True, text=True, timeout=timeout, cwd=home
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr
