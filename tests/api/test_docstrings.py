"""The examples in the public names' docstrings run as they stand."""

import doctest
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fssl
from fssl_common.runtime.commands import DEFAULT_ADDRESS
from tests.support.parties import free_address

# These only hold values, and the examples of the names that return them show them.
RECORDS = {"AggregationResult", "ClientVerdict", "Job", "Outcome", "Round", "ServerResult", "SweepResult", "Verdict"}
RECORDS |= {"ScanResult"}


@pytest.mark.parametrize("name", sorted(set(fssl.__all__) - RECORDS))
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = getattr(fssl, name).__doc__.replace(DEFAULT_ADDRESS, free_address())
    example = doctest.DocTestParser().get_doctest(text, {"__name__": "example"}, name, None, 0)
    assert doctest.DocTestRunner().run(example) == (0, len(example.examples)) and example.examples


def test_importing_it_loads_nothing_heavy():
    script = "import fssl, sys; print(sorted({'torch', 'grpc', 'pydantic', 'numpy', 'click'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


@pytest.mark.parametrize("page", ["api.md", "extending.md"])
def test_the_python_in_the_manual_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs" / page).read_text(), re.DOTALL)
    for block in blocks:
        exec(block, {"__name__": "manual"})
    assert blocks and list(tmp_path.glob("runs/*/model.safetensors"))
