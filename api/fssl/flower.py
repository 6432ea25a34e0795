"""The defense as a strategy for Flower. docs/flower.md shows how to use it."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fssl.aggregating import Aggregator, ClientVerdict, claimed_samples
from fssl_server.defenses import Defense
from fssl_server.settings import DEFAULT_DEFENSE

try:
    from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
    from flwr.serverapp import Grid
    from flwr.serverapp.strategy import FedAvg
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("This needs Flower. In fssl's source folder: pip install '.[flower]'") from error

log = logging.getLogger("flwr")  # Its lines then stand among Flower's own.


class DefendedStrategy(FedAvg):
    """Flower's `FedAvg`, with fssl's checks and a defense in place of the plain mean. The clients stay as they are.

    Args:
        module, images, defense, settings, embedding: As for `fssl.Aggregator`.
        options: As for Flower's `FedAvg`. By default it waits for as many nodes as the defense needs.

    Raises:
        FsslError: As `fssl.Aggregator` does.
    """

    def __init__(
        self,
        module: nn.Module,
        images: Tensor | None = None,
        defense: str | Defense | type[Defense] = DEFAULT_DEFENSE,
        settings: Mapping[str, Any] | None = None,
        embedding: str = "",
        **options: Any,
    ) -> None:
        self.aggregator = Aggregator(module, images, defense, settings, embedding)
        self.verdicts: dict[int, dict[str, ClientVerdict]] = {}
        """By round, and then by node id."""
        super().__init__(**options)
        self.min_train_nodes: int = max(self.min_train_nodes, self.aggregator.min_uploads)
        self._tensor_names, self._base = list(module.state_dict()), ArrayRecord()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._base = arrays  # Flower does not hand the global model to `aggregate_train`.
        messages: Iterable[Message] = super().configure_train(server_round, arrays, config, grid)
        return messages

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, MetricRecord]:
        by_node = {str(reply.metadata.src_node_id): reply for reply in _without_errors(replies)}
        result = self.aggregator.aggregate_or_keep(
            self._state_dict(self._base),
            {node: self._upload(reply) for node, reply in by_node.items()},
            {node: self._claimed_size(reply) for node, reply in by_node.items()},
        )
        self.verdicts[server_round] = result.verdicts
        accepted = self._alike(reply for node, reply in by_node.items() if result.verdicts[node].accepted)
        contents = [reply.content for reply in accepted]
        metrics = self.train_metrics_aggr_fn(contents, self.weighted_by_key) if contents else MetricRecord()
        metrics["fssl-accepted"] = sum(verdict.accepted for verdict in result.verdicts.values())
        for node, verdict in result.verdicts.items():
            metrics[f"fssl-weight-{node}"] = verdict.weight
        for line in result.warnings():
            log.warning("%s", line)
        names = self._names(self._base)
        return ArrayRecord({key: Array(result.weights[names[key]]) for key in self._base}), metrics

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        return super().aggregate_evaluate(server_round, self._alike(_without_errors(replies)))

    def _names(self, arrays: ArrayRecord) -> dict[str, str]:
        """A record that was made from a list numbers its arrays."""
        numbered = {str(place): name for place, name in enumerate(self._tensor_names)}
        return numbered if numbered.keys() == set(arrays) else {key: key for key in arrays}

    def _state_dict(self, arrays: ArrayRecord) -> dict[str, Tensor]:
        return {name: torch.from_numpy(arrays[key].numpy()) for key, name in self._names(arrays).items()}

    def _upload(self, reply: Message) -> dict[str, Tensor]:
        """Empty where it cannot be read, which admission then refuses."""
        try:
            (arrays,) = reply.content.array_records.values()
            return self._state_dict(arrays)
        except Exception:  # On a client's bytes, a decoder may raise anything.
            return {}

    def _claimed_size(self, reply: Message) -> int:
        claims = [record.get(self.weighted_by_key) for record in reply.content.metric_records.values()]
        return claimed_samples(claims[0]) if len(claims) == 1 else 0

    def _alike(self, replies: Iterable[Message]) -> list[Message]:
        """The most that have metrics of one form. Flower would end the run over a single reply that differs."""
        by_form = defaultdict(list)
        for reply in filter(self._claimed_size, replies):
            ((name, metrics),) = reply.content.metric_records.items()
            form = frozenset((key, len(value) if isinstance(value, list) else None) for key, value in metrics.items())
            by_form[name, form].append(reply)
        return max(by_form.values(), key=len, default=[])


def _without_errors(replies: Iterable[Message]) -> list[Message]:
    sound = []
    for reply in replies:
        if reply.has_error():
            log.warning("Node %d failed: %.300r", reply.metadata.src_node_id, reply.error.reason)
        else:
            sound.append(reply)
    return sound
