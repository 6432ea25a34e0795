import pytest
import torch
from hypothesis import HealthCheck, settings

from fssl_common import registry
from tests.support.parties import Parties

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="50 kills in the chaos test, and 10,000 hostile calls")


@pytest.fixture(scope="session")
def long(request):
    return request.config.getoption("--long")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FSSL_CACHE", str(tmp_path_factory.mktemp("cache")))
        torch.set_num_threads(1)
        yield


@pytest.fixture
def parties(tmp_path):
    with Parties(tmp_path) as started:
        yield started


@pytest.fixture
def switches(tmp_path, monkeypatch):
    """A folder in which files turn on the faults of tests/support/plugins.py."""
    (folder := tmp_path / "switches").mkdir()
    monkeypatch.setenv("TEST_SWITCHES", str(folder))
    return folder


@pytest.fixture(autouse=True)
def forget_own_plugins():
    yield
    registry.own.clear()
