"""Federated self-supervised learning, with a server that keeps backdoors out. docs/api.md is the reference.

Importing it is quick: each name, and PyTorch with it, loads on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fssl.aggregating import AggregationResult, Aggregator, ClientVerdict
    from fssl.experiments import SweepResult, run, sweep
    from fssl.joining import Client
    from fssl.scanning import repair, scan
    from fssl.serving import Server, ServerResult, serve
    from fssl_client.attacks.base import Attack
    from fssl_client.job import Job
    from fssl_common.errors import FsslError
    from fssl_common.models.files import load_encoder
    from fssl_common.models.network import Network
    from fssl_common.tasks import Task
    from fssl_lab.measure.figures import Summary
    from fssl_server.defenses import Defense, Outcome, Round, Verdict, judge
    from fssl_server.defenses.finished import ScanResult

__all__ = [
    "AggregationResult", "Aggregator", "Attack", "Client", "ClientVerdict", "Defense", "FsslError", "Job", "Network",
    "Outcome", "Round", "ScanResult", "Server", "ServerResult", "Summary", "SweepResult", "Task", "Verdict", "judge",
    "load_encoder", "repair", "run", "scan", "serve", "sweep",
]  # fmt: skip

_HOMES = {
    "fssl.aggregating": ("AggregationResult", "Aggregator", "ClientVerdict"),
    "fssl.experiments": ("SweepResult", "run", "sweep"),
    "fssl.joining": ("Client",),
    "fssl.scanning": ("ScanResult", "repair", "scan"),
    "fssl.serving": ("Server", "ServerResult", "serve"),
    "fssl_client.attacks.base": ("Attack",),
    "fssl_client.job": ("Job",),
    "fssl_common.errors": ("FsslError",),
    "fssl_common.models.files": ("load_encoder",),
    "fssl_common.models.network": ("Network",),
    "fssl_common.tasks": ("Task",),
    "fssl_lab.measure.figures": ("Summary",),
    "fssl_server.defenses": ("Defense", "Outcome", "Round", "Verdict", "judge"),
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("fssl")
    if name in ("flower", "nvflare"):
        return import_module(f"fssl.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(home), name)
    raise AttributeError(f"module 'fssl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
