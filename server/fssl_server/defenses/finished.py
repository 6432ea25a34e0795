"""Scanning and repairing one finished encoder, with no other model to compare it with."""

import copy
import logging
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fssl_common.errors import DataError, SettingsError
from fssl_common.hardening import drill
from fssl_common.hardening.stamps import stamped
from fssl_common.models.evaluation import spread
from fssl_common.models.network import Network, frozen_copy
from fssl_common.runtime import devices
from fssl_common.runtime.seeds import derive_seed
from fssl_server.admission.bounds import size
from fssl_server.defenses.stages.repairing import MOST_DRIFT
from fssl_server.defenses.trigger_search import (
    COARSE_CELLS,
    FINE_AREA,
    Search,
    View,
    as_score,
    by_score,
    searched_and_unseen,
)
from fssl_server.defenses.wording import as_evidence, as_png

log = logging.getLogger(__name__)

# With fewer, too few are left over to score a finding on.
MIN_IMAGES = 32
# Cells a side, and the share of the picture. With finer cells, a patch could be found for any encoder.
SHAPES = ((64, 0.03), (32, FINE_AREA), (COARSE_CELLS, 0.2))
SEARCH_STEPS = 60
LIMIT, BEYOND_DOUBT = 2.5, 3.5
PASSES, STEPS = 3, 300
# Shares of each tensor's size: the highest rate, and what decay takes of whatever plain pictures do not restore.
# A few pictures can restore all of an encoder with this many parameters. A larger one gets less of both.
RATES, SHRINKAGE, RESTORABLE = (0.01, 0.05), 1.2, 250_000
# It is also held layer by layer, with up to this weight.
LAYERWISE = 30


@dataclass(frozen=True)
class ScanResult:
    """What a scan found. It can show that an encoder has a backdoor, and never that it has none."""

    score: float
    """The log of how much closer together the best mark draws different pictures."""
    evidence: bytes
    """That mark, as a PNG picture."""
    limit: float = LIMIT

    @property
    def suspect(self) -> bool:
        return self.score > self.limit

    @property
    def confidence(self) -> Literal["high", "moderate", "none"]:
        """That there is a backdoor."""
        return "high" if self.score > BEYOND_DOUBT else "moderate" if self.suspect else "none"

    def __str__(self) -> str:
        figures = f"(score {self.score:.2f}, limit {self.limit})"
        if not self.suspect:
            return f"No trigger was found {figures}. The search can miss one, so this does not rule a backdoor out."
        odds = "very probably" if self.confidence == "high" else "probably"
        return f"This encoder {odds} has a backdoor: one mark makes different pictures look alike to it {figures}."


@dataclass(frozen=True)
class Repaired:
    network: Network
    before: ScanResult
    after: ScanResult
    drift: float
    """How far plain pictures have moved, in their standard deviations."""


class _Finding(NamedTuple):
    score: float
    trigger: Tensor


def scan(network: Network, images: Tensor, seed: int = 0) -> ScanResult:
    return _result(_findings(network, images, seed))


def repair(network: Network, images: Tensor, seed: int = 0) -> Repaired:
    """A copy learns to ignore marks, first of all those that a scan finds. It goes on while a scan suspects it."""
    teacher, student = frozen_copy(network, network.state_dict()), copy.deepcopy(network)
    share = min(1, RESTORABLE / sum(tensor.numel() for tensor in network.encoder.parameters()))
    rate = RATES[0] + share * (RATES[1] - RATES[0])
    rates = {name: rate * size(name, tensor.detach()) for name, tensor in student.encoder_parameters().items()}
    findings, known = _findings(network, images, seed), list[Tensor]()
    before = _result(findings)
    for number in range(1, PASSES + 1):
        log.info("Repairing, pass %d of at most %d.", number, PASSES)
        known += [finding.trigger for finding in findings if finding.score > LIMIT / 2]
        generator = devices.generator(network.device, derive_seed(seed, "repair", number))
        lesson = drill.Drill(teacher, images, generator, known, layerwise=(1 - share) * LAYERWISE)
        drill.train(student, lesson, rates, STEPS, share * SHRINKAGE)
        if not (after := _result(findings := _findings(student, images, derive_seed(seed, number)))).suspect:
            break
    if (drift := View(student, images).drift_from(View(teacher, images))) > MOST_DRIFT:
        log.warning("The repair has changed the encoder much (a drift of %.1f). Measure it before you use it.", drift)
    return Repaired(student, before, after, drift)


@torch.enable_grad()
def _findings(network: Network, images: Tensor, seed: int) -> list[_Finding]:
    if (count := len(images.flatten(1).unique(dim=0))) < MIN_IMAGES:
        raise DataError(f"A scan needs {MIN_IMAGES} different pictures, and works best with 100. There are {count}.")
    seed = derive_seed(seed, "scan")
    # In a sorted set, the pictures that score a finding would be of other classes than those that were searched.
    images = images[torch.randperm(len(images), generator=torch.Generator().manual_seed(seed)).to(images.device)]
    view = View(frozen_copy(network, network.state_dict()), images)
    if not view.spread > 1e-9:
        raise DataError("The encoder gives all of these pictures the same embedding, or one that is not finite.")
    if not view.embed((images[:2] / 255).requires_grad_()).requires_grad:
        raise SettingsError("A scan follows the encoder's gradient, and it has none. Take no_grad out of its forward.")
    log.info("Searching for triggers, on %d pictures.", len(images))
    search = Search(view, view, images, FINE_AREA, seed)
    unseen = searched_and_unseen(images)[1] / 255
    # Among pictures that are much alike, any glaring patch drowns the differences. So it must work on varied ones too.
    tints = torch.rand(len(unseen), 3, 4, 4, generator=devices.generator(images.device, seed), device=images.device)
    trials = unseen, unseen.lerp(functional.interpolate(tints, unseen.shape[2:], mode="bilinear"), 0.5)

    def gathering(mark: Tensor, pixels: Tensor) -> float:
        return as_score((spread(view.embed(pixels)) / (spread(view.embed(stamped(pixels, mark))) + 1e-12)).log())

    marks = (search.alone(cells, area, SEARCH_STEPS) for cells, area in SHAPES)
    return [_Finding(min(gathering(mark, pixels) for pixels in trials), mark) for mark in marks]


def _result(findings: list[_Finding]) -> ScanResult:
    best = max(findings, key=by_score)
    return ScanResult(best.score, as_png(as_evidence(best.trigger)))
