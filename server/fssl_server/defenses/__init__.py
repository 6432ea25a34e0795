"""Defenses. A rule is a file in rules/, and a check or a repair that goes with any rule is one in stages/.

docs/extending.md shows how to write one of your own.
"""

from fssl_server.defenses.base import Defense, Outcome, Verdict, judge
from fssl_server.defenses.round import Round

__all__ = ["Defense", "Outcome", "Round", "Verdict", "judge"]
