"""An experiment small enough to run in seconds."""

import json

from tests.support.parties import fssl, sets

TOY = {
    "model.image_size": 16,
    "data.partition.shards": 5,
    "data.partition.images": 16,
    "clients_per_round": 4,
    "rounds": 2,
    "pretraining.rounds": 1,
    "pretraining.training.epochs": 1,
    "training.epochs": 1,
    "attack.attackers": 1,
    "attack.epochs": 2,
    "inspection.images": 8,
    "monitor.bank": 100,
    "monitor.test": 50,
    "device": "cpu",
}


def toy_arguments(out, **settings):
    untrained = str(settings.get("attack__name")).startswith("junk")
    toy = {key: value for key, value in TOY.items() if not (untrained and key == "attack.epochs")}
    return [
        "demo",
        "--out",
        str(out),
        *sets(toy | {key.replace("__", "."): v for key, v in settings.items()}),
    ]


def run_toy(out, code=0, **settings):
    output = fssl("run", *toy_arguments(out, **{"launcher": "inline", "defense": "eminspector"} | settings), code=code)
    return output if code else json.loads((out / "summary.json").read_text())
