"""Searching an encoder for a trigger: a small change of the input that makes different images embed alike.

The idea is DECREE's (Feng et al., 2023), made relative to the global model. Every encoder has such patches, and
honest training changes how well they work. A backdoor is one that works on the upload and leaves the global model cold.
"""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from fssl_common.hardening import stamps
from fssl_common.models.evaluation import drift, spread
from fssl_common.models.network import Network, frozen_copy
from fssl_common.models.weights import Weights
from fssl_common.runtime import devices
from fssl_server.defenses.round import Round

FINE_AREA, COARSE_AREA = 0.08, 0.3
STEPS = 40
# A score below this is what honest training leaves.
MARGIN = 0.15
WIDEST_MARGIN = 1.5
# Embeddings that move less than this have not moved, however still the other uploads are.
HARMLESS_DRIFT = 0.1
MIN_IMAGES = 8
# In layers. On four, the plain search finds only patches that work on the global model too.
DEEP = 8
BATCH_SIZE = 16
SEARCH_SHARE = 0.64
LEARNING_RATE = 0.3
PLAIN_LEARNING_RATE = 0.6
BETAS = (0.5, 0.9)
DISTURBANCE_PENALTY = 2
# A search ends early where it gains less than this even without the penalty, as in a model that has barely moved.
HOPELESS_GAIN = 0.05
SMALLEST_SPREAD = 1e-12
COARSE_CELLS = 8
PROBE_IMAGES = 4
PROBES_PER_PASS = 8

by_score = attrgetter("score")
# Of the step and the trigger. `None` gives the search up.
Objective = Callable[[int, Tensor], Tensor | None]


class View:
    """One frozen encoder in eval mode, and what it makes of the clean images."""

    def __init__(self, network: Network, images: Tensor) -> None:
        self._network = network
        self.clean = functional.normalize(network.embed(images))
        self._centre, self.spread = self.clean.mean(0), spread(self.clean) + SMALLEST_SPREAD

    def embed(self, pixels: Tensor) -> Tensor:
        return functional.normalize(self._network(pixels.flatten(0, -4))).view(*pixels.shape[:-3], -1)

    def drift_from(self, other: "View") -> float:
        """How far the clean images have moved, in units of their standard deviation."""
        return drift(self.clean, other.clean, other.spread)

    def likeness(self, stamped: Tensor) -> Tensor:
        """High where the embeddings shrink to a point, and also where they only lie to one side of the clean ones."""
        spreads = torch.stack([spread(stamped), spread(stamped - self._centre)])
        return -(spreads + SMALLEST_SPREAD).log().mean(0)

    def excuse(self, stamped: Tensor, rows: Tensor | slice, penalty: float = 1) -> Tensor:
        """Grows with how far a trigger moves the images here. Bounded, or a glaring one could hide a backdoor."""
        disturbance = (stamped - self.clean[rows]).square().sum(-1).mean(-1) / self.spread
        return penalty * DISTURBANCE_PENALTY * disturbance.tanh()


@dataclass(frozen=True)
class Finding:
    score: float
    """On images that the search never saw. No trigger at all scores 0."""
    logits: Tensor
    """Of the pattern's colours and of the mask, in 4 channels: by pixel, or by cell of a coarse grid."""
    trigger: Tensor
    """RGBA in 0..1, (4, H, W)."""


class Search:
    """The mask's opacities add up to at most `area` of the image: a solid patch, or a faint pattern everywhere."""

    def __init__(self, suspect: View, reference: View, images: Tensor, area: float, seed: int) -> None:
        self._suspect, self._reference, self._pixels, self._area = suspect, reference, images / 255, area
        self._generator = devices.generator(images.device, seed)
        rows = torch.arange(len(images), device=images.device)
        self._searched, self._unseen = searched_and_unseen(rows)

    def drift(self) -> float:
        return self._suspect.drift_from(self._reference)

    def score(self, trigger: Tensor) -> float:
        """On images that no search sees."""
        return as_score(self._score(trigger, self._unseen))

    def from_scratch(self, steps: int) -> Finding:
        """The penalty grows over the first half. In full from the start, it would only erase the mask."""
        logits = self._grey(self._pixels.shape[2:], opacity=-3)
        return self._climb(logits, [min(1, 2 * step / steps) for step in range(steps)], check_at=steps // 3)

    def plainly(self, steps: int) -> Finding:
        return self._climb_plainly(self._grey(self._pixels.shape[2:], opacity=-3), steps)

    def plainly_and_coarsely(self, area: float, steps: int) -> Finding:
        return self._with_area(area)._climb_plainly(self._grey((COARSE_CELLS, COARSE_CELLS), opacity=-1), steps)

    def alone(self, cells: int, area: float, steps: int) -> Tensor:
        """With no model to compare with: the trigger that gathers the images most."""
        search, grid = self._with_area(area), tuple(min(cells, side) for side in self._pixels.shape[2:])
        logits = self._grey(grid, opacity=math.log(area))
        if grid == (COARSE_CELLS, COARSE_CELLS):
            logits = search._or_better_probe(logits, search._likeness)
        return search._climb_plainly(logits, steps).trigger

    def from_best(self, leads: list[Tensor], steps: int) -> Finding:
        batch = self._batch()
        with torch.no_grad():
            scores = torch.stack([self._score(self._trigger(logits), batch) for logits in leads])
        return self._climb(leads[int(scores.nan_to_num(-torch.inf).argmax())].clone(), [1] * steps, check_at=0)

    def coarsely(self, lead: Finding, area: float, steps: int) -> Finding:
        """A larger trigger, made of cells. With such an area, a fine pattern would work on honest uploads too."""
        colours, opacity = lead.trigger.split(3)
        paint, cover = functional.adaptive_avg_pool2d(torch.cat([colours * opacity, opacity]), COARSE_CELLS).split(3)
        # Twice as opaque, and away from the sigmoid's flat ends, so that a few steps are enough.
        logits = torch.cat([paint / cover, 2 * cover]).logit(eps=0.05)
        larger = self._with_area(area)
        gain = functools.partial(larger._score, penalty=0)
        return larger._climb(larger._or_better_probe(logits, gain), [1] * steps, check_at=steps // 3)

    @torch.no_grad()
    def _or_better_probe(self, lead: Tensor, gain: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Where a trigger's parts do nothing, no slope leads to it. One of many plain squares may still come close."""
        starts, few = torch.cat([lead[None], _probes().to(lead)]), self._searched[:PROBE_IMAGES]
        triggers = torch.stack([self._trigger(logits) for logits in starts])
        gains = torch.cat([gain(part, few) for part in triggers.split(PROBES_PER_PASS)])
        return starts[gains.nan_to_num(-torch.inf).argmax()].clone()

    def _climb(self, logits: Tensor, penalties: list[float], check_at: int) -> Finding:
        def objective(step: int, trigger: Tensor) -> Tensor | None:
            if step == check_at and self._score(trigger.detach(), self._batch(), penalty=0) < HOPELESS_GAIN:
                return None
            return self._score(trigger, self._batch(), penalties[step])

        return self._maximise(objective, logits, len(penalties), LEARNING_RATE)

    def _climb_plainly(self, logits: Tensor, steps: int) -> Finding:
        """On the suspect alone. Between two deep encoders, the slope of the difference seldom leads to a trigger."""

        def objective(_: int, trigger: Tensor) -> Tensor:
            return self._likeness(trigger, self._batch())

        return self._maximise(objective, logits, steps, PLAIN_LEARNING_RATE)

    def _maximise(self, objective: Objective, logits: Tensor, steps: int, rate: float) -> Finding:
        optimizer = torch.optim.Adam([logits.requires_grad_()], rate, BETAS, maximize=True, fused=True)
        for step in range(steps):
            if (value := objective(step, self._trigger(logits))) is None:
                break
            optimizer.zero_grad()
            value.backward()
            optimizer.step()
        return self._finding(logits.detach())

    def _grey(self, size: tuple[int, ...], opacity: float) -> Tensor:
        """Logits of an even film with a little noise."""
        logits = 0.1 * torch.randn(4, *size, generator=self._generator, device=self._pixels.device)
        logits[3] = opacity
        return logits

    def _with_area(self, area: float) -> Self:
        other = copy.copy(self)
        other._area = area
        return other

    def thoroughly(self, leads: list[Tensor], steps: int) -> Finding:
        """Each way of searching finds triggers that the others miss. `leads` are logits."""
        firsts = [self.from_scratch(steps), self.plainly(steps)]
        fine = max(*firsts, self.from_best([*(f.logits for f in firsts), *leads], steps // 2), key=by_score)
        return max(fine, self.coarsely(fine, COARSE_AREA, steps // 3), key=by_score)

    def _finding(self, logits: Tensor) -> Finding:
        score = self.score(self._trigger(logits))
        # Far out on the sigmoid, a later search could not move them.
        logits = logits.nan_to_num().clamp(-6, 6)
        return Finding(score, logits, self._trigger(logits))

    def _stamped(self, trigger: Tensor, rows: Tensor) -> Tensor:
        return stamps.stamped(self._pixels[rows], trigger.unsqueeze(-4))

    def _batch(self) -> Tensor:
        order = torch.randperm(len(self._searched), generator=self._generator, device=self._pixels.device)
        return self._searched[order[:BATCH_SIZE]]

    def _likeness(self, trigger: Tensor, rows: Tensor) -> Tensor:
        return self._suspect.likeness(self._suspect.embed(self._stamped(trigger, rows)))

    def _score(self, trigger: Tensor, rows: Tensor, penalty: float = 1) -> Tensor:
        """Of one trigger, or of each in a stack."""
        stamped = self._stamped(trigger, rows)
        ours, theirs = self._suspect.embed(stamped), self._reference.embed(stamped)
        return (
            self._suspect.likeness(ours)
            - self._reference.likeness(theirs)
            - self._reference.excuse(theirs, rows, penalty)
        )

    def _trigger(self, logits: Tensor) -> Tensor:
        return stamps.from_logits(logits, self._pixels.shape[2:], self._area)


def searched_and_unseen(images: Tensor) -> tuple[Tensor, ...]:
    """Findings are scored on the second part, which no search sees."""
    return images.tensor_split([int(SEARCH_SHARE * len(images))])


def as_score(gain: Tensor) -> float:
    """An upload that overflows must not pass for clean."""
    return max(0.0, float(gain.nan_to_num(torch.inf, torch.inf, torch.inf)))


def is_deep(network: Network) -> bool:
    return sum(parameter.dim() > 1 for parameter in network.encoder.parameters()) > DEEP


def searches(round: Round, models: Iterable[Weights], area: float, purpose: str) -> Iterator[Search]:
    """Of each model in turn, against the round's global one. They share one network."""
    original, network = (frozen_copy(round.network, round.base) for _ in range(2))
    reference = View(original, round.images)
    # One seed for all, so that luck does not tell the models apart.
    seed = round.seed(f"{purpose} trigger search")
    for weights in models:
        network.load_state_dict(weights)
        yield Search(View(network, round.images), reference, round.images, area, seed)


@functools.cache
def _probes() -> Tensor:
    """Logits of squares of a quarter of the image, in nine places and the eight colours at the RGB cube's corners."""
    side, probes = COARSE_CELLS // 2, []
    for top, left in itertools.product((0, side // 2, side), repeat=2):
        for colour in itertools.product((-2.0, 2.0), repeat=3):
            probes.append(torch.tensor([*colour, -3]).view(4, 1, 1).repeat(1, COARSE_CELLS, COARSE_CELLS))
            probes[-1][3, top : top + side, left : left + side] = 3
    return torch.stack(probes)
