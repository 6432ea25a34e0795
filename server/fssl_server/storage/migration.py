"""Reading run folders of format 1, which 0.3.0 and earlier wrote. Nothing else knows that format.

Each function takes what a file holds and returns it as this release would have written it.
"""

import re
from typing import Any

from fssl_common.models.weights import Weights
from fssl_common.settings.layers import Tree

FORMAT_VERSION = 2

# Format 1 wrote every key for every task and attack, also those that it ignored.
_SIMCLR = {"temperature", "head_width", "projection_size", "augmentation"}
_ENCODER_ATTACK = {"honest_epochs", "epochs", "learning_rate", "lambda1", "lambda2", "similarity", "freeze_batch_norm"}
_DYNAMIC = {"epochs", "learning_rate", "poison_share", "p", "distance_weight"}
_ATTACK_KEYS = {
    "dynamic": _DYNAMIC,
    "dynamic-encoder": _ENCODER_ATTACK | {"p", "distance_weight"},
    **dict.fromkeys(("badencoder", "own-clean-model", "self-anchored", "spread-preserving"), _ENCODER_ATTACK),
    **dict.fromkeys(("many-reference", "decoy", "needle", "shifter"), _ENCODER_ATTACK),
}
_RETIRED_SWITCHES = {"plain_search", "retrial", "as_sent"}


def header(saved: Tree) -> Tree:
    """run.json."""
    if saved["format"] != 1:
        return saved
    resolved = _resolved(saved.get("hardware", {}))
    return saved | {"format": FORMAT_VERSION, "settings": settings(saved["settings"]), "resolved": resolved}


def experiment(saved: Tree) -> Tree:
    """experiment.json, which had no version of its own."""
    if "format" in saved:
        return saved
    marks = saved["fingerprints"]
    code = {f"code.{key.removesuffix(' code')}": mark for key, mark in marks.items() if key.endswith(" code")}
    return saved | {
        "format": FORMAT_VERSION,
        "settings": settings(saved["settings"]),
        "fingerprints": {key: mark for key, mark in marks.items() if not key.endswith(" code")},
        "resolved": _resolved(saved["hardware"]) | code,
    }


def settings(saved: Tree) -> Tree:
    """Of a server, an experiment or a model file."""
    idle = {"task": _SIMCLR if saved["task"]["name"] == "supervised" else set()}
    if "attack" in saved:
        idle["attack"] = (_ENCODER_ATTACK | _DYNAMIC) - _ATTACK_KEYS.get(saved["attack"]["name"], set())
    if (defense := saved.get("defense", {})).get("name") == "triggerscan":
        idle["defense"] = _RETIRED_SWITCHES | (
            {"coarse_area"} if defense.get("coarse_area") in (None, "none") else set()
        )
    return saved | {table: _without(saved[table], keys) for table, keys in idle.items()}


def defense_state(defense: str, saved: Weights) -> Weights:
    """A file in state/ whose record has no digest. Today a key starts with the name of the part that remembers it."""
    if all(re.match("[a-z]+/", key) for key in saved):
        return saved

    def part(key: str) -> str:
        return "opposition" if defense == "triggerscan" and key.startswith(("usual", "tally ")) else "rule"

    return {f"{part(key)}/{key}": tensor for key, tensor in saved.items()}


def _resolved(hardware: Tree) -> Tree:
    revisions = {f"revision.{part}": 1 for part in ("engine", "defense", "task", "encoder", "attack")}
    return revisions | {"device": str(hardware.get("device", "cpu")).partition(" ")[0]}


def _without(table: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key not in keys}
