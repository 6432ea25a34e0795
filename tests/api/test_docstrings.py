"""The examples in the public names' docstrings run as they stand."""

import doctest
import subprocess
import sys

import pytest

import fssl
from fssl_common.runtime.commands import DEFAULT_ADDRESS
from tests.support.parties import free_address

# These only hold values, and the examples of the names that return them show them.
RECORDS = {"AggregationResult", "ClientVerdict", "Job", "Outcome", "Round", "ServerResult", "SweepResult", "Verdict"}


@pytest.mark.parametrize("name", sorted(set(fssl.__all__) - RECORDS))
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = getattr(fssl, name).__doc__.replace(DEFAULT_ADDRESS, free_address())
    example = doctest.DocTestParser().get_doctest(text, {"__name__": "example"}, name, None, 0)
    assert doctest.DocTestRunner().run(example) == (0, len(example.examples)) and example.examples


def test_importing_it_loads_nothing_heavy():
    script = "import fssl, sys; print(sorted({'torch', 'grpc', 'pydantic', 'numpy', 'click'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
