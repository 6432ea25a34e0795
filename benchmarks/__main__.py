"""python -m benchmarks --flower ENV [--data PATH] [--repeats N] [--only GROUP]"""

import argparse
import tempfile
from pathlib import Path

import torch

from benchmarks import default_defense, links, parts, rounds, rules, soak, starts, streaming, training
from benchmarks.measuring import Setup
from fssl_common.runtime import devices
from fssl_common.runtime.limits import usable_cores
from fssl_common.runtime.tables import render_table

GROUPS = {
    "round": rounds.against_flower,
    "scale": rounds.with_more_uploads,
    "crowd": soak.crowd,
    "link": links.long_link,
    "rules": rules.against_flower,
    "defense": default_defense.default_defense,
    "defense-224": default_defense.on_large_pictures,
    "inspection": rules.inspection,
    "epoch": training.epoch,
    "step": training.step,
    "start": starts.starts,
    "streaming": streaming.streaming,
    "parts": parts.parts,
}


def main():
    parser = argparse.ArgumentParser(description="Measures each row side by side, and prints medians and ratios.")
    parser.add_argument("--flower", type=Path, default=Path(".venv-flower"), help="A virtual environment with flwr.")
    parser.add_argument("--data", default="cifar10", help="CIFAR-10, by name or as a folder of pictures.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", action="append", choices=GROUPS, help="May be repeated.")
    arguments = parser.parse_args()
    chosen, flower = arguments.only or list(GROUPS), arguments.flower.absolute() / "bin/python"
    if {"round", "rules"} & set(chosen) and not flower.exists():
        parser.error(f"{flower} does not exist. `make .venv-flower/.installed` installs Flower.")
    if arguments.repeats < 1:
        parser.error("--repeats is 1 or more.")
    print(", ".join(f"{key}: {value}" for key, value in devices.hardware(torch.device("cpu")).items()), flush=True)
    for name in chosen:
        torch.set_num_threads(usable_cores())
        # Not in /tmp, which may be memory: a commit is meant to reach a disk.
        with tempfile.TemporaryDirectory(prefix=".benchmark-", dir=".") as folder:
            rows = list(GROUPS[name](Setup(flower, arguments.data, arguments.repeats, Path(folder).absolute())))
        table = render_table(["work", "ours", "against", "theirs", "ratio", "target"], [row.cells() for row in rows])
        print(f"\n{table}", flush=True)


if __name__ == "__main__":
    main()
