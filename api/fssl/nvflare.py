"""The defense as an aggregator for NVFlare. docs/nvflare.md shows how to use it."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from statistics import median_low
from typing import Any

import torch
from torch import Tensor, nn

from fssl.aggregating import Aggregator, ClientVerdict, claimed_samples
from fssl_common.errors import DataError, FsslError
from fssl_server.settings import DEFAULT_DEFENSE

try:
    from nvflare.apis.event_type import EventType
    from nvflare.apis.fl_context import FLContext
    from nvflare.apis.shareable import Shareable
    from nvflare.app_common.abstract.fl_model import FLModel, MetaKey, ParamsType
    from nvflare.app_common.aggregators.model_aggregator import ModelAggregator
    from nvflare.app_common.app_constant import AppConstants
    from nvflare.app_common.app_event_type import AppEventType
    from nvflare.app_common.utils.fl_model_utils import FLModelUtils
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("This needs NVFlare. In fssl's source folder: pip install '.[nvflare]'") from error

log = logging.getLogger(__name__)


class DefendedAggregator(ModelAggregator):
    """fssl's checks and a defense in place of NVFlare's weighted mean. The clients stay as they are.

    Args:
        module, defense, settings, embedding: As for `fssl.Aggregator`.
        images: The path, on the server, of a tensor that `torch.save` wrote. NVFlare keeps a job as JSON, so the
            tensor itself works only where this object is made in the server's own process.

    Raises:
        FsslError: As `fssl.Aggregator` does, once the job starts.
    """

    def __init__(
        self,
        module: nn.Module,
        images: Tensor | str | Path | None = None,
        defense: str = DEFAULT_DEFENSE,
        settings: dict[str, Any] | None = None,
        embedding: str = "",
    ) -> None:
        super().__init__()
        # NVFlare writes the job from the attributes that are named like these arguments.
        self.module, self.defense, self.settings, self.embedding = module, defense, settings, embedding
        self.images = str(images) if isinstance(images, Path) else images
        self.verdicts: dict[int, dict[str, ClientVerdict]] = {}
        """By round, counted from 1, and then by site."""
        self._aggregator: Aggregator | None = None
        self._base: Mapping[str, Any] = module.state_dict()
        self._results: dict[str, FLModel] = {}

    @property
    def aggregator(self) -> Aggregator:
        """Made on first use, since whoever writes the job may not have the server's images."""
        if self._aggregator is None:
            images = _read_images(self.images) if isinstance(self.images, str) else self.images
            self._aggregator = Aggregator(self.module, images, self.defense, self.settings, self.embedding)
        return self._aggregator

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        super().handle_event(event_type, fl_ctx)
        if event_type == EventType.START_RUN:
            try:
                log.info("The defense needs %d uploads a round.", self.aggregator.min_uploads)
            except FsslError as error:
                self.system_panic(str(error), fl_ctx)
        elif event_type == AppEventType.BEFORE_AGGREGATION and (model := fl_ctx.get_prop(AppConstants.GLOBAL_MODEL)):
            self._base = model["weights"]

    def accept(self, shareable: Shareable, fl_ctx: FLContext) -> bool:
        """ScatterAndGather leaves the result's name as the site wrote it, so it is taken from the connection."""
        self._results[fl_ctx.get_peer_context().get_identity_name()] = FLModelUtils.from_shareable(shareable, fl_ctx)
        return True

    def accept_model(self, model: FLModel) -> None:
        self._results[model.meta["client_name"]] = model

    def reset_stats(self) -> None:
        self._results = {}

    def aggregate_model(self) -> FLModel:
        results, self._results = self._results, {}
        base = {name: torch.as_tensor(value) for name, value in self._base.items()}
        result = self.aggregator.aggregate_or_keep(
            base,
            {site: _weights(model, base) for site, model in results.items()},
            {site: claimed_samples(m.meta.get(MetaKey.NUM_STEPS_CURRENT_ROUND, 1)) for site, m in results.items()},
        )
        self.verdicts[len(self.verdicts) + 1] = result.verdicts
        for line in result.warnings():
            log.warning("%s", line)
        accepted = [model for site, model in results.items() if result.verdicts[site].accepted]
        as_difference = any(model.params_type == ParamsType.DIFF for model in accepted)
        old, self._base = self._base, {n: _like(self._base[n], tensor) for n, tensor in result.weights.items()}
        return FLModel(
            ParamsType.DIFF if as_difference else ParamsType.FULL,
            {name: new - old[name] for name, new in self._base.items()} if as_difference else dict(self._base),
            metrics=_typical_metrics(accepted),
        )


def _like(old: Any, tensor: Tensor) -> Any:
    """A job exchanges either tensors or NumPy arrays."""
    return tensor if isinstance(old, Tensor) else tensor.numpy()


def _read_images(path: str) -> Tensor:
    try:
        return torch.as_tensor(torch.load(path, "cpu", weights_only=True))
    except Exception as error:  # On damaged bytes, an unpickler may raise anything.
        raise DataError(f"{path} is no tensor of images that torch.save wrote: {error!s:.200}") from error


def _weights(model: FLModel, base: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Empty where the result cannot be read, which admission then refuses."""
    try:
        sent = {name: torch.as_tensor(value) for name, value in model.params.items()}
        if model.params_type != ParamsType.DIFF:
            return sent
        return {name: base[name] + change.reshape(base[name].shape) for name, change in sent.items()}
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
        return {}


def _typical_metrics(models: list[FLModel]) -> dict[str, float]:
    """Medians, since NVFlare picks the best model by them and one site must not decide that."""
    values: dict[str, list[float]] = {}
    for metrics in (model.metrics for model in models if isinstance(model.metrics, dict)):
        for name, value in metrics.items():
            if isinstance(value, int | float) and math.isfinite(value):
                values.setdefault(name, []).append(value)
    return {name: median_low(each) for name, each in values.items() if len(each) > len(models) / 2}
