"""Aggregation rules, a file each. docs/extending.md shows how to add one from another package."""

from fssl_server.defenses.base import Defense, Outcome, Verdict, judge
from fssl_server.defenses.round import Round

__all__ = ["Defense", "Outcome", "Round", "Verdict", "judge"]
