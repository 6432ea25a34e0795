"""python -m benchmarks [--data PATH] [--repeats N] [--only GROUP]"""

import argparse
import tempfile
from pathlib import Path

import torch

from benchmarks import (
    default_defense,
    features,
    from_a_folder,
    links,
    parts,
    rounds,
    rules,
    soak,
    starts,
    streaming,
    training,
)
from benchmarks.measuring import Setup
from fssl_common.runtime import devices
from fssl_common.runtime.limits import usable_cores
from fssl_common.runtime.tables import render_table

GROUPS = {
    "round": rounds.against_peers,
    "round-vit": rounds.with_a_large_model,
    "scale": rounds.with_more_uploads,
    "crowd": soak.crowd,
    "link": links.long_link,
    "rules": rules.against_flower,
    "defense": default_defense.default_defense,
    "defense-224": default_defense.on_large_pictures,
    "inspection": rules.inspection,
    "epoch": training.epoch,
    "lightly": from_a_folder.against_lightly,
    "step": training.step,
    "tasks": training.tasks,
    "features": features.features,
    "start": starts.starts,
    "streaming": streaming.streaming,
    "parts": parts.parts,
}


def main():
    parser = argparse.ArgumentParser(description="Measures each row side by side, and prints medians and ratios.")
    parser.add_argument("--data", default="cifar10", help="CIFAR-10, by name or as a folder of pictures.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", action="append", choices=GROUPS, help="May be repeated.")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats is 1 or more.")
    print(", ".join(f"{key}: {value}" for key, value in devices.hardware(torch.device("cpu")).items()), flush=True)
    for name in arguments.only or GROUPS:
        torch.set_num_threads(usable_cores())
        # Not in /tmp, which may be memory: a commit is meant to reach a disk.
        with tempfile.TemporaryDirectory(prefix=".benchmark-", dir=".") as folder:
            rows = list(GROUPS[name](Setup(arguments.data, arguments.repeats, Path(folder).absolute())))
        table = render_table(["work", "ours", "against", "theirs", "ratio", "target"], [row.cells() for row in rows])
        print(f"\n{table}", flush=True)


if __name__ == "__main__":
    main()
