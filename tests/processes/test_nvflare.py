"""The aggregator inside real NVFlare. `make test-cluster` installs NVFlare in an environment of its own."""

import re

import pytest

from tests.support.peers import NVFLARE, ROOT, run

pytestmark = [pytest.mark.cluster, pytest.mark.skipif(not NVFLARE.exists(), reason="NVFlare is not installed")]


def test_it_decides_as_the_aggregator_does_and_outlasts_hostile_results(tmp_path):
    assert "as the aggregator" in run(NVFLARE, tmp_path, "python", "-m", "tests.support.nvflare_results")


def test_the_example_runs_in_the_simulator(tmp_path):
    short = ["--rounds", "3", "--sites", "3", "--transfer", "DIFF"]
    log = run(NVFLARE, tmp_path, "python", ROOT / "examples/frameworks/nvflare_job.py", *short)
    assert float(re.findall(r"'accuracy': ([\d.]+)", log)[-1]) > 0.3, log
