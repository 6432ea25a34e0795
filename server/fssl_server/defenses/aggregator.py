"""From a round's admitted uploads to the next model: bounds, the defense, and a trial step."""

import io
import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from fssl_common.data.images import UNLABELLED, Examples
from fssl_common.errors import DataError
from fssl_common.models.weights import Weights
from fssl_common.runtime import devices
from fssl_common.runtime.seeds import derive_seed
from fssl_common.tasks import Task
from fssl_server.admission.bounds import rein_in
from fssl_server.defenses.base import Defense, Outcome, Verdict
from fssl_server.defenses.round import Round, Upload, capped_samples
from fssl_server.settings import Aggregation
from fssl_server.storage.records import VerdictRecord

log = logging.getLogger(__name__)

DEFENSE_FAILED = "the defense failed"


@dataclass(frozen=True)
class Aggregate:
    weights: Weights
    verdicts: list[VerdictRecord]
    model_kept: str | None
    evidence: dict[str, bytes]
    """PNG files by client."""


class Aggregator:
    def __init__(
        self,
        settings: Aggregation,
        defense: Defense,
        task: Task,
        images: Tensor,
        device: torch.device,
        secret: str,
        labels: Tensor | None = None,
    ) -> None:
        self._settings, self._defense, self._task, self._secret = settings, defense, task, secret
        if len(images) < defense.min_images():
            needs = f"{settings.defense.name} needs {defense.min_images()} inspection images or more"
            raise DataError(f"{needs}, and works best with 100. There are {len(images)}.")
        self._images = images.to(device)
        self._labels = (torch.full((len(images),), UNLABELLED) if labels is None else labels).to(device)
        defense.check_task(task)
        defense.check_labels(task, self._labels)
        self.network = task.make_network(device)

    def aggregate(self, number: int, base: Weights, admitted: Iterable[Upload]) -> Aggregate:
        """It lets go of the uploads before the trial step, which is a round's peak in memory."""
        judged = self._judge(number, base, sorted(admitted, key=lambda upload: upload.client))
        kept = judged.model_kept or self._try_a_step(judged.weights, number)
        return replace(judged, weights=base, model_kept=kept) if kept else judged

    def _judge(self, number: int, base: Weights, uploads: list[Upload]) -> Aggregate:
        if self._settings.bounds.max_lead:
            uploads = rein_in(uploads, base, self._settings.bounds.max_lead)
        priors = torch.tensor(self._priors(uploads), dtype=torch.float64)
        round = Round(number, base, uploads, priors, self._images, self.network, self._task, self._secret, self._labels)
        outcome, kept = self._decide(round)
        verdicts = [
            VerdictRecord(client=u.client, samples=u.samples, shrunk_tensors=len(u.unshrunk), **_finite(verdict))
            for u, verdict in zip(uploads, outcome.verdicts, strict=True)
        ]
        pictures = {u.client: verdict.evidence for u, verdict in zip(uploads, outcome.verdicts, strict=True)}
        evidence = {client: _png(picture) for client, picture in pictures.items() if picture is not None}
        return Aggregate(outcome.weights, verdicts, kept, evidence)

    def _priors(self, uploads: Sequence[Upload]) -> list[float]:
        weighting = self._settings.weighting
        by_samples = weighting == "samples" or (weighting == "auto" and self._defense.weighs_by_samples)
        if by_samples and not self._settings.client_weights:
            return capped_samples(uploads)
        return [self._settings.client_weights.get(upload.client, 1.0) for upload in uploads]

    def _decide(self, round: Round) -> tuple[Outcome, str | None]:
        """The defense's outcome, and why the model stays as it is, if it does."""
        try:
            outcome = _stepped(round, self._defense.aggregate(round), self._settings.step_size)
            if len(outcome.verdicts) != len(round):
                raise ValueError(f"{len(outcome.verdicts)} verdicts for {len(round)} uploads")
            if not any(verdict.accepted for verdict in outcome.verdicts):
                return outcome, "no upload was accepted"
            return outcome, None
        except Exception as error:  # Whatever an upload can provoke in a rule must not end the run.
            log.exception("The defense failed in round %d.", round.number)
            verdicts = [Verdict(False, 0, None, DEFENSE_FAILED)] * len(round)
            return Outcome(round.base, verdicts), f"{DEFENSE_FAILED}: {error!r:.200}"

    def _try_a_step(self, weights: Weights, number: int) -> str | None:
        """Why the model stays as it is, if it does."""
        try:
            finite = self._takes_a_finite_step(weights, derive_seed(self._secret, number, "trial step"))
        except Exception as error:  # As above: the rule may have returned anything.
            log.exception("The trial step failed in round %d.", number)
            return f"{DEFENSE_FAILED}: {error!r:.200}"
        return None if finite else "the aggregate could not take one finite training step"

    def _takes_a_finite_step(self, weights: Weights, seed: int) -> bool:
        network = self.network
        network.load_state_dict(weights)
        images = self._images[torch.arange(2) % len(self._images)]
        if not network.embed(images).isfinite().all():
            return False
        examples = Examples(images, torch.zeros(2, dtype=torch.int64)).to(network.device)
        loss = self._task.loss(network.train(), examples, devices.generator(network.device, seed))
        # From finite gradients an optimizer takes a finite step, so none is made: its state is twice the model.
        trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(loss, trainable, materialize_grads=True)
        return all(bool(tensor.sum().isfinite()) for tensor in (loss, *gradients, *network.state_dict().values()))


def _stepped(round: Round, outcome: Outcome, step_size: float) -> Outcome:
    """G + eta (G+ - G). Running statistics are never extrapolated."""
    if step_size == 1:
        return outcome
    steps = dict.fromkeys(round.real_valued, min(1.0, step_size)) | dict.fromkeys(round.parameters, step_size)
    moved = {name: round.base[name].lerp(outcome.weights[name], step) for name, step in steps.items()}
    return Outcome(outcome.weights | moved, [replace(v, weight=v.weight * step_size) for v in outcome.verdicts])


def _finite(verdict: Verdict) -> dict[str, Any]:
    """JSON has no infinity."""
    score = verdict.score if verdict.score is not None and math.isfinite(verdict.score) else None
    weight = verdict.weight if math.isfinite(verdict.weight) else 0.0
    return {"accepted": verdict.accepted, "weight": weight, "score": score, "reason": verdict.reason}


def _png(picture: Tensor) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(picture.permute(1, 2, 0).numpy()).save(buffer, "PNG")
    return buffer.getvalue()
