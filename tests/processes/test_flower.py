"""The strategy inside real Flower. `make test-cluster` installs Flower in an environment of its own."""

import re

import pytest

from tests.support import flower
from tests.support.peers import FLOWER, ROOT, run

pytestmark = [pytest.mark.cluster, pytest.mark.skipif(not FLOWER.exists(), reason="Flower is not installed")]


def test_the_strategy_decides_as_the_aggregator_does_and_outlasts_hostile_replies(tmp_path):
    assert "as the aggregator" in run(FLOWER, tmp_path, "python", "-m", "tests.support.flower_replies")


def test_the_example_runs_under_a_superlink(tmp_path):
    with flower.deployment(tmp_path, ["shard=0", "shard=1", "shard=2 attacker=true"]):
        app = ROOT / "examples/frameworks"
        log = run(FLOWER, tmp_path, "flwr", "run", app, "--stream", "--run-config", "rounds=2 nodes=3")
    assert len(set(re.findall(r"fssl-weight-\d+", log))) == 3, log
    assert float(re.findall(r"'accuracy': ([\d.]+)", log)[-1]) > 0.3, log
