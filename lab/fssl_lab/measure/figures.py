"""An experiment's figures: their names, and tables of them."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import BaseModel, Field

from fssl_common.runtime.tables import percent, render_table


class UploadCounts(BaseModel):
    judged: int = 0
    rejected: int = 0
    refused: int = 0
    shrunk: int = 0


class TriggerFigures(BaseModel):
    start: int
    asr: float
    rounds_to_learn: int | None


Figure = float | None


class Summary(BaseModel):
    """An experiment's outcome, as in its summary.json. Shares are fractions, and None where they are undefined.

    docs/experiments.md explains each field. The main ones are `accuracy`, `asr` (attack success), `asr_floor`,
    `tpr` (the share of malicious uploads that were rejected) and `fpr` (that of honest ones).

    Example:
        >>> import fssl
        >>> summary = fssl.run("quick", out="runs/first", defense="krum")
        >>> summary.accuracy > 0.5, summary.uploads["honest"].judged
        (True, 8)
    """

    accuracy: Annotated[Figure, Field(title="accuracy")]
    asr: Annotated[Figure, Field(title="attack success")]
    asr_floor: Annotated[Figure, Field(title="floor")]
    asr_nontarget: Annotated[Figure, Field(title="attack success without the target class")] = None
    asr_mean: Annotated[Figure, Field(title="attack success over all rounds")] = None
    asr_first: Annotated[Figure, Field(title="attack success before the switch")] = None
    asr_new: Annotated[Figure, Field(title="attack success of the new trigger")] = None
    rounds_to_learn: Annotated[Figure, Field(title="rounds until the new trigger reaches 80% (a count)")] = None
    triggers: dict[str, TriggerFigures] = Field(default_factory=dict)
    tpr: Annotated[Figure, Field(title="malicious rejected")]
    fpr: Annotated[Figure, Field(title="honest rejected")]
    uploads: dict[str, UploadCounts]
    accuracy_before: Annotated[Figure, Field(title="accuracy before the attack")] = None
    own_asr: Annotated[Figure, Field(title="attack success in the attackers' own models")] = None
    own_gap_change: Annotated[Figure, Field(title="class-gap change in the attackers' own models")] = None
    accuracy_untrained: Annotated[Figure, Field(title="untrained accuracy")] = None
    pretraining_seconds: float = 0
    rounds: int
    idle_rounds: int = 0
    seconds: float
    aggregation_seconds: float

    @property
    def note(self) -> str:
        """What changed the result, and is no defense's doing."""
        idle = f"{self.idle_rounds} rounds kept the model" if self.idle_rounds else ""
        return "; ".join(filter(None, [admission_note(self.uploads), idle]))


METRIC_NAMES = {key: field.title for key, field in Summary.model_fields.items() if field.title}
"""The figures that a table can show, and what it calls them."""

_COLUMNS = ("accuracy_untrained", "accuracy", "asr", "asr_floor", "tpr", "fpr")


def admission_note(uploads: Mapping[str, UploadCounts]) -> str:
    counts = [(deed, getattr(n, deed), role) for deed in ("refused", "shrunk") for role, n in uploads.items()]
    deeds = [f"{deed} {count} {role}" for deed, count, role in counts if count]
    return f"admission {', '.join(deeds)}".replace("shrunk", "shrank") if deeds else ""


def summary_rows(summaries: Mapping[str, Summary], heading: str = "defense") -> tuple[list[str], list[list[str]]]:
    headings = [heading, *(METRIC_NAMES[key] for key in _COLUMNS)]
    rows = [[name, *(percent(getattr(summary, key)) for key in _COLUMNS)] for name, summary in summaries.items()]
    if any(notes := [summary.note for summary in summaries.values()]):
        return [*headings, "note"], [[*row, note] for row, note in zip(rows, notes, strict=True)]
    return headings, rows


def summary_table(defense: str, summary: Summary) -> str:
    """With a table of the triggers, where there are several."""
    tables = [render_table(*summary_rows({defense: summary}))]
    if summary.triggers:
        rows = [(name, t.start, percent(t.asr), t.rounds_to_learn or "never") for name, t in summary.triggers.items()]
        tables.append(render_table(["trigger", "from round", METRIC_NAMES["asr"], "rounds to reach 80%"], rows))
    if summary.asr_new is not None:
        tables.append(f"Attack success before the first switch: {percent(summary.asr_first)}")
    return "\n\n".join(tables)
