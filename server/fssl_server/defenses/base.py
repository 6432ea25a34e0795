"""What a defense is, and what it returns."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from fssl_common import registry
from fssl_common.models.weights import Weights
from fssl_common.settings.base import Settings, validate
from fssl_common.tasks import Task
from fssl_server.defenses.round import Round
from fssl_server.settings import DefenseChoice


@dataclass(frozen=True)
class Verdict:
    accepted: bool
    weight: float
    """The share of this upload's update that enters the new model."""
    score: float | None
    reason: str
    evidence: Tensor | None = None
    """A picture for the operator: RGBA, uint8, (4, H, W)."""


@dataclass(frozen=True)
class Outcome:
    weights: Weights
    verdicts: Sequence[Verdict]
    """One for each upload, in order."""


class Defense(Settings):
    """A rule. Its fields are its settings, and the first line of its docstring is its summary."""

    weighs_by_samples: ClassVar[bool] = False

    def min_uploads(self) -> int:
        """The server never calls `aggregate` with fewer."""
        return 1

    def min_images(self) -> int:
        """The server does not start with fewer inspection images."""
        return 1

    def check_task(self, task: Task) -> None:
        """Raises a SettingsError where the rule cannot work on this task."""

    def check_labels(self, task: Task, labels: Tensor) -> None:
        """Raises a DataError where the inspection images lack labels that the rule needs."""

    @abstractmethod
    def aggregate(self, round: Round) -> Outcome: ...

    def state(self) -> Weights:
        """What the rule remembers of earlier rounds. It is committed with each model."""
        return {}

    def restore(self, state: Weights) -> None:
        """Takes back what `state` gave, when a run is resumed."""


def judge(round: Round, coefficients: Tensor, scores: Tensor, reasons: Sequence[str]) -> Outcome:
    """The outcome G + sum c_i u_i. An upload is accepted where its coefficient is positive."""
    rows = zip(coefficients.tolist(), scores.tolist(), reasons, strict=True)
    verdicts = [Verdict(weight > 0, weight, score, reason) for weight, score, reason in rows]
    return Outcome(round.combine(coefficients), verdicts)


def make_defense(choice: DefenseChoice) -> Defense:
    rule: type[Defense] = registry.load("defense", choice.name)
    return validate(rule, choice.model_extra, "defense.")
