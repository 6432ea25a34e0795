"""What a few forward passes tell about each upload."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fssl_common.hardening.stamps import stamped
from fssl_common.models.network import frozen_copy
from fssl_common.models.weights import Weights
from fssl_server.defenses.maths import clip_factors
from fssl_server.defenses.round import Round, Upload
from fssl_server.defenses.rules.neutral_statistics import with_neutral_statistics
from fssl_server.defenses.trigger_search import (
    FINE_AREA,
    Search,
    View,
    as_score,
    searched_and_unseen,
    searches,
)

IMAGES = 24
# An update that the bound has shortened is searched at its sent length, or as near to it as this drift allows.
TELLING_DRIFT = 0.6


@dataclass(frozen=True)
class Reading:
    upload: Upload
    factor: float
    """What shortens its update to the bounds."""
    drift: float
    """How far it then moves plain pictures, in their standard deviations."""
    hidden: float
    """The share of that drift which comes from unfamiliar directions. In a backdoor, these cancel the familiar ones."""
    searched_factor: float


class Screen:
    """It works on images that no search sees."""

    def __init__(self, round: Round) -> None:
        self._round, self._images = round, searched_and_unseen(round.images)[1][:IMAGES]
        self._network = frozen_copy(round.network, round.base)
        self._global = View(frozen_copy(round.network, round.base), self._images)

    def readings(self) -> list[Reading]:
        """The bounds are the low medians of the updates' lengths, and of the lengths of their familiar parts."""
        round, names = self._round, list(self._round.network.encoder_parameters())
        factors, rows = clip_factors(round.norms, round.norms.median()), []
        for upload, factor in zip(round.progress.each("screening", round.uploads), factors.tolist(), strict=True):
            model = self._model(upload, factor)
            filtered = round.network.whole(round.familiar.filtered(round.base, model))
            length = torch.stack([(filtered[name] - round.base[name]).double().norm() for name in names]).norm()
            whole = self._view(model)
            rows.append((float(length), whole.drift_from(self._global), whole.drift_from(self._view(filtered))))
        lengths = torch.tensor(rows, dtype=torch.float64)[:, 0]
        factors = factors * (further := clip_factors(lengths, lengths.median()))
        readings = []
        for upload, factor, share, (_, drift, hidden) in zip(
            round.uploads, factors.tolist(), further.tolist(), rows, strict=True
        ):
            hidden_share = min(1, hidden / drift) if 0 < drift < torch.inf else 0
            searched = self._searched_factor(upload, factor, drift * share)
            readings.append(Reading(upload, factor, drift * share, hidden_share, searched))
        return readings

    def _searched_factor(self, upload: Upload, factor: float, drift: float) -> float:
        """A backdoor's drift grows more slowly than its length, so the estimate is checked on the upload as sent."""
        estimate = factor * max(1, TELLING_DRIFT / (drift or 1))
        return 1 if estimate >= 1 or self._view(upload.weights).drift_from(self._global) <= TELLING_DRIFT else estimate

    def searches(self, readings: Sequence[Reading]) -> Iterator[Search]:
        each = self._round.progress.each("searching for triggers", readings)
        return searches(self._round, (self._model(r.upload, r.searched_factor) for r in each), FINE_AREA, "sentry's")

    def scores(self, readings: Sequence[Reading], marks: Sequence[Tensor]) -> Tensor:
        """(uploads, marks), as a search would score them."""
        if not marks:
            return torch.zeros(len(readings), 0)
        marked = stamped(self._images / 255, torch.stack(list(marks))[:, None])
        theirs = self._global.embed(marked)
        expected, rows = self._global.likeness(theirs) + self._global.excuse(theirs, slice(None)), []
        for reading in self._round.progress.each("trying the marks that were found", readings):
            view = self._view(self._model(reading.upload, reading.searched_factor))
            rows.append([as_score(gain) for gain in view.likeness(view.embed(marked)) - expected])
        return torch.tensor(rows)

    def neutral_score(self, reading: Reading, mark: Tensor) -> float:
        """Under the statistics of a site with pale or blurred pictures, a glaring patch can act as a trigger."""
        searched = replace(reading.upload, weights=self._model(reading.upload, reading.searched_factor))
        neutral = with_neutral_statistics(self._round, searched) or searched
        return float(self.scores([replace(reading, upload=neutral, searched_factor=1)], [mark]))

    def _model(self, upload: Upload, factor: float) -> Weights:
        return replace(self._round, uploads=[upload]).combine(torch.tensor([factor]))

    def _view(self, weights: Weights) -> View:
        self._network.load_state_dict(weights)
        return View(self._network, self._images)
