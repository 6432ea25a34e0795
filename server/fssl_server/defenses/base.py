"""What a defense is, and what it returns."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor

from fssl_common.models.weights import Weights
from fssl_common.settings.plugins import Plugin
from fssl_common.tasks import Task
from fssl_server.defenses.round import Round
from fssl_server.settings import DefenseChoice


@dataclass(frozen=True)
class Verdict:
    """A rule's finding on one upload. `judge` makes these for most rules."""

    accepted: bool
    weight: float
    """The share of this upload's update that enters the new model."""
    score: float | None
    reason: str
    evidence: Tensor | None = None
    """A picture for the operator: RGBA, uint8, (4, H, W)."""
    trigger: Tensor | None = None
    """One that this upload was found to hold: RGBA in 0..1, (4, H, W)."""
    limit: float | None = None
    """The score above which the rule would reject it, for the report."""


@dataclass(frozen=True)
class Outcome:
    """What a rule returns: the next model's state dict, and its verdicts."""

    weights: Weights
    verdicts: Sequence[Verdict]
    """One for each upload, in order."""


class Defense(Plugin):
    """An aggregation rule. Its fields are its settings, as in `--set defense.keep=3`.

    A rule implements `aggregate`. It may also override `min_uploads`, and `state` with `restore`.

    Raises:
        SettingsError: A setting is unknown or out of range, when a run starts.

    Example:
        >>> import fssl
        >>> class Shortest(fssl.Defense):
        ...     '''Averages the shortest updates.'''
        ...     keep: int = 3
        ...     def aggregate(self, round):
        ...         kept = round.norms.argsort().argsort() < self.keep
        ...         return fssl.judge(round, round.shares(kept), round.norms, ["by its length"] * len(round))
        >>> fssl.run("quick", out="runs/shortest", defense=Shortest(keep=2)).rounds
        2
    """

    weighs_by_samples: ClassVar[bool] = False
    needs_task: ClassVar[bool] = False
    """If so, it cannot judge a bare module."""
    finds_triggers: ClassVar[bool] = False
    """If so, its verdicts carry the triggers that the `unlearn` stage is to remove."""

    steering: bool = False
    """Also reject a client whose changes to some tensor add up, over the rounds, to far more than the others'."""
    opposition: bool = False
    """In self-supervised training, also reject a client whose updates keep pointing against most others."""
    unlearn: bool = False
    """Then train the aggregate to ignore the triggers that the rule found, or else the best one in the aggregate."""

    repair: bool = False
    """Then keep only the familiar part of the round's step, and train the new model to ignore marks on pictures."""
    repair_steps: PositiveInt | None = None
    """Of that training, 32 pictures each. By default 40, and up to 120 for a small encoder."""

    @model_validator(mode="after")
    def _no_idle_steps(self) -> Self:
        if self.repair_steps and not self.repair:
            raise ValueError("repair_steps has no effect without repair.")
        return self

    def min_uploads(self) -> int:
        """The server never calls `aggregate` with fewer."""
        return 1

    def min_images(self) -> int:
        """The server does not start with fewer inspection images."""
        return 0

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
    """The outcome in which each update enters the model with its coefficient: G + sum c_i u_i.

    Args:
        round: The round that the rule was given.
        coefficients: A number for each upload, such as `round.shares(flags)`. One that is not positive
            rejects the upload.
        scores: A number for each upload, for the records.
        reasons: A few words for each upload, for the operator.

    Raises:
        ValueError: One of them is not as long as the round, or the coefficients are flags.

    Example:
        >>> import fssl, torch
        >>> class Mean(fssl.Defense):
        ...     def aggregate(self, round):
        ...         return fssl.judge(round, round.shares(torch.ones(len(round))), round.norms, ["fine"] * len(round))
        >>> layer = torch.nn.Linear(1, 1, bias=False)
        >>> base, north, south = ({"weight": torch.tensor([[value]])} for value in (0.0, 0.1, 0.3))
        >>> fssl.Aggregator(layer, defense=Mean()).aggregate(base, {"north": north, "south": south}).weights
        {'weight': tensor([[0.2000]])}
    """
    if (coefficients := torch.as_tensor(coefficients)).dtype == torch.bool:
        raise ValueError("Flags as coefficients would add the updates up. Give round.shares(flags).")
    coefficients = torch.where(coefficients > 0, coefficients, 0)
    rows = zip(coefficients.tolist(), torch.as_tensor(scores).tolist(), reasons, strict=True)
    verdicts = [Verdict(weight > 0, weight, score, reason) for weight, score, reason in rows]
    return Outcome(round.combine(coefficients), verdicts)


def make_defense(choice: DefenseChoice) -> Defense:
    return choice.make(Defense)  # type: ignore[type-abstract]
