"""The defense alone, for any module and any training framework."""

import math
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from fssl.arguments import as_settings
from fssl_common.errors import DataError
from fssl_common.models.bare_module import wrap
from fssl_common.models.evaluation import drift, spread
from fssl_common.models.weights import Weights, layout_mismatch, unusable_value
from fssl_common.runtime import devices
from fssl_common.settings.base import DeviceName, validate
from fssl_server.admission.checks import Admission
from fssl_server.admission.refusals import Refusal
from fssl_server.defenses import aggregator
from fssl_server.defenses.base import Defense, make_defense
from fssl_server.defenses.round import Inspector, Upload
from fssl_server.settings import DEFAULT_DEFENSE, Aggregation

PROBE_IMAGES = 16
# In standard deviations. Rounding on the way to a client and back stays below this.
REPLACED_DRIFT = 0.05


class _Settings(Aggregation):
    device: DeviceName = "auto"
    secret: str = Field(default_factory=lambda: secrets.token_hex(32))


@dataclass(frozen=True)
class ClientVerdict:
    """What became of one client's upload."""

    accepted: bool
    reason: str
    weight: float = 0
    """The share of its update that entered the model."""
    score: float | None = None
    evidence: bytes | None = None
    """A PNG picture of the trigger that was found in it."""


@dataclass(frozen=True)
class AggregationResult:
    """What `Aggregator.aggregate` returns."""

    weights: dict[str, Tensor]
    """The next global state dict."""
    verdicts: dict[str, ClientVerdict]
    warning: str | None = None
    """Why the weights are still the old ones, or how the model is ailing."""

    def warnings(self) -> list[str]:
        """Sentences for a log."""
        lines = [f"{client} is left out: {v.reason}." for client, v in self.verdicts.items() if not v.accepted]
        return lines + ([f"In this round, {self.warning}."] if self.warning else [])


class Aggregator:
    """Admission's checks, a defense and the health check, as the server runs them. It remembers earlier rounds.

    Args:
        module: Any module with the federation's architecture, which is copied. Its output is taken as the embedding.
            Parameters with `requires_grad=False` are frozen, and no upload changes them.
        images: About 100 that no client sees, as (N, 3, H, W) or (N, 1, H, W). Floats are what the module takes;
            uint8 is divided by 255 first. Rules that only compare weights, such as `krum`, need none.
        defense: A name from `fssl list defenses`, `FILE.py:Name`, or a `Defense`.
        settings: By dotted key: `defense.*`, `bounds.*`, `weighting`, `client_weights`, `step_size`, `device`, and
            `secret`, which seeds the defense's draws and is random by default.
        embedding: For a classifier, the layer whose output is the embedding, as `module.named_modules()` names it.

    Raises:
        FsslError: A setting is wrong, the module cannot take the images, or the rule needs a task or more images.

    Example:
        >>> import fssl, torch
        >>> module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten())
        >>> base = module.state_dict()
        >>> def moved(by):
        ...     return {name: tensor + by for name, tensor in base.items()}
        >>> aggregator = fssl.Aggregator(module, images=torch.rand(8, 3, 8, 8), defense="multi-krum")
        >>> uploads = {"north": moved(0.01), "south": moved(0.02), "east": moved(0.03), "west": moved(float("nan"))}
        >>> result = aggregator.aggregate(base, uploads)
        >>> result.verdicts["north"].accepted, result.verdicts["west"].reason
        (True, "refused: '0.weight' holds NaN or infinity")
    """

    def __init__(
        self,
        module: nn.Module,
        images: Tensor | None = None,
        defense: str | Defense | type[Defense] = DEFAULT_DEFENSE,
        settings: Mapping[str, Any] | None = None,
        embedding: str = "",
    ) -> None:
        self._settings = chosen = validate(_Settings, as_settings({"defense": defense}, settings))
        self._network, pixels = wrap(module, images, devices.usable_devices(chosen.device)[0], embedding)
        inspector = Inspector(self._network, pixels, secret=chosen.secret)
        self._admission = Admission(inspector, chosen.bounds)
        self._aggregator = aggregator.Aggregator(chosen, make_defense(chosen.defense), inspector)
        self.min_uploads = self._aggregator.min_uploads
        self._round, self._probes = 0, pixels[:PROBE_IMAGES]
        self._returned = torch.zeros(0)
        """How the last result embeds the probes."""

    def aggregate(
        self,
        base: Mapping[str, Tensor],
        uploads: Mapping[str, Mapping[str, Tensor]],
        samples: Mapping[str, int] | None = None,
    ) -> AggregationResult:
        """One round. No argument is changed.

        Args:
            base: The global state dict that the clients trained from.
            uploads: Each client's state dict after training, by a name that stays the same from round to round.
            samples: How many images each has trained on, for `fedavg`.

        Raises:
            FsslError: `base` does not fit the module, there are too few uploads for the rule, or the rule failed.
        """
        if not isinstance(uploads, Mapping) or not all(isinstance(each, Mapping) for each in (base, *uploads.values())):
            raise DataError("Give the base as a state dict, and the uploads as a dict of state dicts by client.")
        if samples and (uncounted := uploads.keys() - samples.keys()):
            raise DataError(f"`samples` has no count for {min(map(str, uncounted))}.")
        weights, needed = _on_cpu(base), self.min_uploads
        if problem := layout_mismatch(self._network.state_dict(), weights) or next(
            filter(None, map(unusable_value, weights, weights.values())), None
        ):
            raise DataError(f"The base is no state dict of the module: {problem}.")
        if len(uploads) < needed:
            raise DataError(f"{self._settings.defense.name} needs {needed} uploads, and there are {len(uploads)}.")
        admitted, verdicts = self._admit(weights, uploads, samples or {})
        # A majority is honest, and can do without the rest.
        if len(admitted) < needed and len(admitted) <= len(uploads) / 2:
            return _kept(base, uploads, verdicts)
        if self._is_replaced(weights):
            self._aggregator.forget_anchor()
        result = self._aggregator.aggregate(self._round + 1, weights, admitted)
        self._round, self._returned = self._round + 1, self._embedded(result.weights)
        for v in result.verdicts:
            verdicts[v.client] = ClientVerdict(
                v.accepted, v.explanation, v.weight, v.score, result.evidence.get(v.client)
            )
        return AggregationResult(
            {name: result.weights[name].to(torch.as_tensor(tensor).device, copy=True) for name, tensor in base.items()},
            {client: verdicts[str(client)] for client in uploads},
            result.model_kept or (result.health.warning if result.health else None),
        )

    def aggregate_or_keep(
        self, base: Mapping[str, Tensor], uploads: Mapping[str, Mapping[str, Tensor]], samples: Mapping[str, int]
    ) -> AggregationResult:
        """As `aggregate`, but a round with too few uploads keeps the model, so that a long run goes on."""
        return _kept(base, uploads, {}) if len(uploads) < self.min_uploads else self.aggregate(base, uploads, samples)

    def state(self) -> dict[str, Tensor]:
        """What it remembers of earlier rounds. Save it with your checkpoint, and give the same `secret` to resume."""
        return self._aggregator.state() | {"round": torch.tensor(self._round), "returned": self._returned}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._aggregator.restore(dict(state))
        self._round, self._returned = int(state["round"]), state["returned"]

    def _embedded(self, weights: Weights) -> Tensor:
        self._network.load_state_dict(weights)
        return functional.normalize(self._network.embed(self._probes)).cpu() if len(self._probes) else torch.zeros(0)

    def _is_replaced(self, base: Weights) -> bool:
        """As by `fssl.repair` between two rounds. The old anchor would then teach it its backdoor again."""
        if not len(self._returned) or (now := self._embedded(base)).shape != self._returned.shape:
            return False
        return drift(now, self._returned, spread(self._returned)) > REPLACED_DRIFT

    def _admit(
        self, base: Weights, uploads: Mapping[str, Mapping[str, Tensor]], samples: Mapping[str, int]
    ) -> tuple[list[Upload], dict[str, ClientVerdict]]:
        admitted, refused = [], {}
        for client, weights in uploads.items():
            try:
                admitted.append(self._admission.check(str(client), samples.get(client, 1), _on_cpu(weights), base))
            except Refusal as refusal:
                refused[str(client)] = ClientVerdict(False, f"refused: {refusal.reason}")
        return admitted, refused


def claimed_samples(claim: object) -> int:
    """From a client's own report. Admission refuses the 0 that stands for a claim that cannot be used."""
    return math.ceil(claim) if isinstance(claim, int | float) and 0 < claim < 2**63 else 0


def _kept(base: Mapping[str, Tensor], clients: Iterable[str], refused: dict[str, ClientVerdict]) -> AggregationResult:
    too_few = ClientVerdict(False, "too few uploads passed admission for the defense to run")
    return AggregationResult(dict(base), dict.fromkeys(clients, too_few) | refused, too_few.reason)


def _on_cpu(weights: Mapping[str, Tensor]) -> Weights:
    return {name: torch.as_tensor(tensor).detach().cpu().contiguous() for name, tensor in weights.items()}
