"""From a round's admitted uploads to the next model: the bounds, the defense, and a check of the model's health."""

import logging
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from fssl_common.errors import DataError, FsslError, RoundError, SettingsError
from fssl_common.models.weights import Weights, layout_mismatch, prefixed, under
from fssl_common.runtime import devices
from fssl_server.admission.bounds import rein_in
from fssl_server.defenses.base import Defense, Outcome, Verdict
from fssl_server.defenses.health import Collapse, HealthWatch
from fssl_server.defenses.pipeline import RULE, Pipeline, by_client
from fssl_server.defenses.progress import Progress
from fssl_server.defenses.round import Inspector, Round, Upload, capped_samples
from fssl_server.defenses.wording import as_png
from fssl_server.settings import Aggregation
from fssl_server.storage.records import Health, VerdictRecord

log = logging.getLogger(__name__)

HEALTH = "health/"

_Memory = tuple[Pipeline, Weights]


@dataclass(frozen=True)
class Aggregate:
    weights: Weights
    verdicts: list[VerdictRecord]
    evidence: dict[str, bytes]
    """PNG files by client."""
    model_kept: str | None = None
    """Why the weights are still those of the global model, if they are."""
    health: Health | None = None


class Aggregator:
    def __init__(self, settings: Aggregation, defense: Defense, inspector: Inspector) -> None:
        self._settings, self._inspector, self._by_samples = settings, inspector, defense.weighs_by_samples
        if defense.repair and settings.inspection.data == "noise":
            log.warning("The repair is off, since on noise it would only spoil the model. Give real inspection images.")
            defense = defense.model_copy(update={"repair": False})
        self._pipeline, self._health = Pipeline(defense), HealthWatch(inspector)
        self._progress = Progress()
        self.min_uploads = self._pipeline.min_uploads
        name, images = settings.defense.name, len(inspector.images)
        if images < self._pipeline.min_images:
            needs = f"{name} needs {self._pipeline.min_images} inspection images or more"
            raise DataError(f"{needs}, and works best with 100. There are {images}.")
        if inspector.task:
            defense.check_task(inspector.task)
            defense.check_labels(inspector.task, Round({}, [], inspector).labels)
        elif defense.needs_task:
            raise SettingsError(f"{name} uses the training task, so it cannot judge a bare module.")
        # Whatever is slow in a rule runs this network, or a copy of it.
        inspector.network.register_forward_pre_hook(lambda *_: self._progress.check())

    def state(self) -> Weights:
        """All that is remembered of earlier rounds."""
        return self._pipeline.state() | prefixed(HEALTH, self._health.state())

    def restore(self, state: Weights, same_rule: bool = True) -> None:
        self._pipeline.restore({key: value for key, value in state.items() if same_rule or not key.startswith(RULE)})
        self._health.restore(under(HEALTH, state))

    def forget_anchor(self) -> None:
        """The repair then takes the next round's global model as its anchor."""
        self._pipeline.forget("repair")

    def aggregate(
        self, number: int, base: Weights, admitted: Iterable[Upload], progress: Progress | None = None
    ) -> Aggregate:
        """Raises a RoundError where the machine or the defense fails. `admitted` may be gone through several times."""
        self._progress, memory = progress or Progress(), self._memory()
        try:
            return self._aggregate(number, base, admitted, memory)
        except BaseException:
            self._recall(memory)
            raise
        finally:
            self._progress = Progress()
            devices.release(self._inspector.network.device)

    def _memory(self) -> _Memory:
        return self._pipeline.copy(), self._health.state()

    def _recall(self, memory: _Memory) -> None:
        self._pipeline = memory[0].copy()
        self._health.restore(memory[1])

    def _aggregate(self, number: int, base: Weights, admitted: Iterable[Upload], memory: _Memory) -> Aggregate:
        """Where all uploads together fail, it finds those that provoke the failure, and goes without them."""
        first = self._attempt(number, base, admitted)
        if isinstance(first, Aggregate):
            return first
        log.warning("In round %d, %s. Looking for an upload that provokes this.", number, _in_words(first))
        samples = {upload.client: upload.samples for upload in admitted}
        groups, sound, culprits, result = [sorted(samples)], set[str](), dict[str, str](), None
        while groups and len(culprits) <= len(samples) / 2:
            self._recall(memory)
            group = groups.pop()
            if isinstance(trial := self._attempt(number, base, admitted, {*sound, *group}), Aggregate):
                sound, result = {*sound, *group}, (trial, self._memory())
            elif len(group) > 1:
                groups += [group[len(group) // 2 :], group[: len(group) // 2]]
            else:
                culprits[group[0]] = f"with this upload, {_in_words(trial)}"
        if result is None or len(culprits) > len(samples) / 2:
            if not isinstance(first, Collapse):
                raise self._failure(number, first) from first
            culprits, result = (
                dict.fromkeys(samples, _in_words(first)),
                (Aggregate(base, [], {}, _in_words(first)), memory),
            )
        self._recall(result[1])
        blamed = [_record(Upload(c, {}, samples[c]), Verdict(False, 0, None, why)) for c, why in culprits.items()]
        return replace(result[0], verdicts=sorted(result[0].verdicts + blamed, key=lambda verdict: verdict.client))

    def _attempt(
        self, number: int, base: Weights, admitted: Iterable[Upload], clients: Collection[str] | None = None
    ) -> Aggregate | Exception:
        """It lets go of the uploads before the health check, which is a round's peak in memory."""
        try:
            judged = self._judge(number, base, sorted(admitted, key=lambda upload: upload.client), clients)
            if judged.model_kept:
                return judged
            self._progress.begin("checking the model's health")
            if not all(bool(tensor.sum().isfinite()) for tensor in judged.weights.values()):
                raise Collapse("it could not take one finite training step")
            examined = self._settings.health_check and len(self._inspector.images) > 0
            return replace(judged, health=self._health.examine(base, judged.weights) if examined else None)
        except Collapse as collapse:
            return collapse.with_traceback(None)
        except FsslError:
            raise
        except Exception as error:
            if devices.is_shortage(error) or self._settings.stop_on_defense_error:
                raise self._failure(number, error) from error
            return error

    def _failure(self, number: int, error: Exception) -> RoundError:
        if devices.is_shortage(error):
            return RoundError(f"Round {number} is not committed, as this machine failed: {error!r:.300}.")
        log.error("The defense %s failed in round %d.", self._settings.defense.name, number, exc_info=error)
        return RoundError(f"Round {number} is not committed, as {_in_words(error)}.")

    def _judge(self, number: int, base: Weights, uploads: list[Upload], clients: Collection[str] | None) -> Aggregate:
        network = self._inspector.network
        if self._settings.bounds.max_lead:
            uploads = rein_in(uploads, network.part(base, "shared"), self._settings.bounds.max_lead)
        uploads = [
            replace(upload, weights=network.whole(base, network.part(upload.weights, "shared")), prior=prior)
            for upload, prior in zip(uploads, self._priors(uploads), strict=True)
        ]
        round = Round(base, uploads, self._inspector, number, self._progress)
        round = round if clients is None else round.only(clients)
        outcome = self._pipeline.run(round)
        if problem := layout_mismatch(base, outcome.weights):
            raise ValueError(f"in the outcome's weights, {problem}")
        outcome = _stepped(round, outcome, self._settings.step_size)
        # Whatever a rule returns, the tensors that do not travel stay as they are.
        shared = network.part(outcome.weights, "shared")
        weights = network.whole(base, {name: t.detach().to("cpu", base[name].dtype) for name, t in shared.items()})
        verdicts = by_client(round, outcome)
        kept = None
        if not any(verdict.accepted for verdict in verdicts.values()):
            kept = "no upload was accepted"
        elif _unchanged(round, weights) and not all(_unchanged(round, upload.weights) for upload in uploads):
            kept = "the accepted uploads change nothing"
        records = [_record(upload, verdicts[upload.client]) for upload in uploads if upload.client in verdicts]
        evidence = {client: as_png(v.evidence) for client, v in verdicts.items() if v.evidence is not None}
        return Aggregate(base if kept else weights, records, evidence, kept)

    def _priors(self, uploads: Sequence[Upload]) -> list[float]:
        weighting = self._settings.weighting
        if (weighting == "samples" or (weighting == "auto" and self._by_samples)) and not self._settings.client_weights:
            return capped_samples(uploads)
        return [self._settings.client_weights.get(upload.client, 1.0) for upload in uploads]


def _in_words(failure: Exception) -> str:
    if isinstance(failure, Collapse):
        return f"the aggregate has collapsed: {failure}"
    return f"the defense failed: {failure!r:.200}"


def _unchanged(round: Round, weights: Weights) -> bool:
    return all(torch.equal(weights[name], round.base[name]) for name in round.parameters)


def _stepped(round: Round, outcome: Outcome, step_size: float) -> Outcome:
    """G + eta (G+ - G). Running statistics are never extrapolated."""
    if step_size == 1:
        return outcome
    steps = dict.fromkeys(round.real_valued, min(1.0, step_size)) | dict.fromkeys(round.parameters, step_size)
    moved = {name: round.base[name].lerp(outcome.weights[name], step) for name, step in steps.items()}
    return Outcome(outcome.weights | moved, [replace(v, weight=v.weight * step_size) for v in outcome.verdicts])


def _record(upload: Upload, verdict: Verdict) -> VerdictRecord:
    return VerdictRecord(
        client=upload.client,
        accepted=verdict.accepted,
        weight=_finite(verdict.weight) or 0.0,
        score=_finite(verdict.score),
        limit=_finite(verdict.limit),
        reason=verdict.reason,
        samples=upload.samples,
        shrunk_tensors=len(upload.unshrunk),
    )


def _finite(number: float | None) -> float | None:
    """JSON has no infinity."""
    return number if number is not None and math.isfinite(number) else None
