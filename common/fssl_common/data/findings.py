"""What opening a data set found out, besides its pictures."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fssl_common.data.scale import Scale

log = logging.getLogger(__name__)


@dataclass
class Findings:
    skipped: Counter[str] = field(default_factory=Counter)
    """How many files were left out, by reason."""
    warnings: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    """What does not matter for training, and so is not logged."""
    tables: set[str] = field(default_factory=set)
    """Those that gave the classes."""
    scales: dict[str, Scale] = field(default_factory=dict)
    """By kind of value. A folder's scale is added when the first picture needs it."""
    names: Callable[[], Sequence[str]] | None = None
    """Of the training and then the test pictures, each within its class."""

    def add_scale(self, kind: str, scale: Scale) -> None:
        self.scales[kind] = scale
        low, high = scale.window
        if scale.usual_span is not None and 0 < scale.usual_span < (high - low) / 12:
            self.warn(
                f"A few pictures set the scale of the {kind}, from {low:g} to {high:g}, and most use little of it. "
                "If they are of another kind, move them away. model.window also sets the scale."
            )

    def warn(self, message: str) -> None:
        self.warnings.append(message)
        log.warning("%s", message)
