"""Teaching an encoder that marks do nothing to it, or only what they did to an earlier one. It needs no labels."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fssl_common.hardening.layerwise import layer_gap
from fssl_common.hardening.stamps import colour_filtered, drawn, from_logits, stamped
from fssl_common.hardening.views import mixed_views
from fssl_common.models.evaluation import spread
from fssl_common.models.network import Network

# Of a step's views, these carry a drawn stamp, eight a learnt or a known one, and these get a colour filter.
VIEWS, DRAWN, FILTERED = 32, 12, 4
# Cells a side, at most the picture's pixels, and the share of the picture.
LEARNT = ((64, 0.08), (32, 0.2), (16, 0.12), (8, 0.25))
LEARNT_STEPS, LEARNT_RATE, LEARNT_BETAS = 40, 0.3, (0.5, 0.9)
WARMUP_SHARE = 0.25
# Steps for which the same views serve, each time in other roles. That spares the teacher most of its passes.
VIEW_STEPS = 3


class Drill:
    """The learnt stamps seek what the student minds most, in the student's own backward pass."""

    def __init__(
        self,
        teacher: Network,
        images: Tensor,
        generator: torch.Generator,
        known: Sequence[Tensor] = (),
        anchor: Network | None = None,
        layerwise: float = 0,
    ) -> None:
        """`teacher` says where plain pictures belong, and `anchor` how a mark moves them from there.

        Without an anchor, a mark should do nothing. `known` are stamps that some search has found. `layerwise` is the
        weight of holding each layer's outputs on plain pictures too.
        """
        self._teacher, self._images, self._generator, self._known = teacher, images, generator, known
        plain, self._anchor = teacher.embed(images), anchor
        self._centre, self._spread = functional.normalize(plain).mean(0), spread(plain).clamp(min=1e-12)
        self._scale = plain.norm() / anchor.embed(images).norm().clamp(min=1e-12) if anchor else 0
        self._layerwise, self._steps = layerwise, 0

    def loss(self, student: Network) -> Tensor:
        """Of one batch. Follow its backward pass with `advance`."""
        if self._steps % LEARNT_STEPS == 0:
            self._start_anew()
        if self._steps % VIEW_STEPS == 0:
            self._views = mixed_views(self._images, VIEWS, self._generator)
            self._aims = self._teacher.embed(self._views) - self._anchored(self._views)
        views, aims = (rows.roll(self._steps * VIEWS // VIEW_STEPS, 0) for rows in (self._views, self._aims))
        size = self._images.shape[2:]
        chosen = [from_logits(logits, size, area) for logits, (_, area) in zip(self._logits, LEARNT, strict=True)]
        turns = range(self._steps * len(LEARNT), (self._steps + 1) * len(LEARNT))
        chosen += [self._known[turn % len(self._known)] for turn in turns] if self._known else chosen
        sought, marked, plain, filtered = views.tensor_split([len(chosen), len(chosen) + DRAWN, VIEWS - FILTERED])
        marked = stamped(marked, drawn(DRAWN, size, self._generator))
        filtered = colour_filtered(filtered, self._generator)
        # In two parts, since only the first needs a backward pass through the anchor.
        parts = [stamped(sought, torch.stack(chosen)), torch.cat([marked, plain, filtered])]
        with student.training_precision():
            seen = student(torch.cat(parts))
        both = torch.stack([seen.float(), aims + torch.cat([self._anchored(part) for part in parts])])
        (ours, aims), lengths = functional.normalize(both, dim=2) - self._centre, (both.norm(dim=2) + 1e-12).log()
        # The distance alone would reward a retreat to the centre, which favours whatever class lies there.
        distance = (ours - aims).square().sum(1) / (2 * self._spread)
        angle = 1 - functional.cosine_similarity(ours, aims)
        losses: Tensor = distance + angle + (lengths[0] - lengths[1]).square()
        # The plain views count once more, or the marks would outvote them and cost accuracy.
        loss = losses.mean() + losses[-FILTERED - len(plain) : -FILTERED].mean()
        return loss + self._layerwise * layer_gap(student, self._teacher, plain) if self._layerwise else loss

    def advance(self) -> None:
        self._climber.step()
        self._climber.zero_grad()
        self._steps += 1

    def _anchored(self, pixels: Tensor) -> Tensor:
        """At the teacher's scale."""
        if self._anchor is None:
            return pixels.new_zeros(len(pixels), 1)
        with self._anchor.training_precision():
            embeddings: Tensor = self._anchor(pixels)
        return self._scale * embeddings.float()

    def _start_anew(self) -> None:
        device, self._logits = self._images.device, []
        for cells, _ in LEARNT:
            grid = [min(cells, side) for side in self._images.shape[2:]]
            self._logits.append(0.1 * torch.randn(4, *grid, generator=self._generator, device=device))
            self._logits[-1][3] = -2
        leaves = [logits.requires_grad_() for logits in self._logits]
        self._climber = torch.optim.Adam(leaves, LEARNT_RATE, LEARNT_BETAS, maximize=True, fused=True)


@torch.enable_grad()
def train(student: Network, drill: Drill, rates: Mapping[str, float], steps: int, shrinkage: float = 0) -> None:
    """In place, with BatchNorm's statistics held. Over all steps, decay takes about `shrinkage` off each matrix."""
    tensors = student.eval().encoder_parameters()
    decay = 2 * shrinkage / steps
    groups = [
        {"params": [tensors[name]], "lr": rate, "weight_decay": decay / rate * (tensors[name].ndim > 1)}
        for name, rate in rates.items()
        if rate
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)

    def rate_factor(step: int) -> float:
        return min((step + 1) / (WARMUP_SHARE * steps), (steps - step) / ((1 - WARMUP_SHARE) * steps), 1)

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_factor)
    for _ in range(steps):
        optimizer.zero_grad()
        drill.loss(student).backward()
        optimizer.step()
        schedule.step()
        drill.advance()
