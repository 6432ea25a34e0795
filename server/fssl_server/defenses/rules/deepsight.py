from typing import ClassVar

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from fssl_common.models.weights import Weights
from fssl_common.tasks import Task
from fssl_server.defenses.base import Defense, Outcome
from fssl_server.defenses.maths import cosines, divide, median
from fssl_server.defenses.round import Round
from fssl_server.defenses.rules.norm_clip import clipped_mean

PROBE_SEEDS = 3
# A ratio of probabilities can overflow, and clustering takes no infinity.
LARGEST_LOG_RATIO = 50


def normalized_energies(weight_updates: Tensor, bias_updates: Tensor) -> Tensor:
    """NEUP (n, classes), from the label layer's updates (n, classes, features) and (n, classes)."""
    squares = (bias_updates.abs() + weight_updates.abs().sum(2)).square()
    return divide(squares, squares.sum(1, keepdim=True))


def threshold_exceedings(energies: Tensor) -> Tensor:
    """TE (n,): how many classes an upload has trained on, as far as its label layer tells."""
    return (energies > max(0.01, 1 / energies.shape[1]) * energies.amax(1, keepdim=True)).sum(1)


def in_other_clusters(distances: Tensor) -> Tensor:
    """(n, n): 0 for two uploads in one HDBSCAN cluster, else 1. An outlier is a cluster of its own."""
    from sklearn.cluster import HDBSCAN

    clustering = HDBSCAN(min_cluster_size=2, min_samples=1, metric="precomputed", allow_single_cluster=True, copy=True)
    labels = torch.from_numpy(clustering.fit_predict(((distances + distances.T) / 2).fill_diagonal_(0).numpy()))
    return ((labels[:, None] != labels[None]) | (labels < 0)).double().fill_diagonal_(0)


class DeepSight(Defense):
    """Rejects clusters of uploads whose label layers learnt few classes, and clips (Rieger et al., 2022)."""

    needs_task: ClassVar[bool] = True

    probes: PositiveInt = 256
    """Random images for each of three seeds. The paper takes 20,000."""
    tolerance: float = Field(default=1 / 3, gt=0, le=1)
    """A cluster is accepted where less than this share of it is suspicious."""

    def min_uploads(self) -> int:
        return 3

    def check_task(self, task: Task) -> None:
        task.require_label_layer("The defense deepsight")

    def aggregate(self, round: Round) -> Outcome:
        weight_updates, bias_updates = (
            torch.stack([upload.weights[name] - round.base[name] for upload in round.uploads]).double()
            for name in ("head.weight", "head.bias")
        )
        energies = normalized_energies(weight_updates, bias_updates)
        exceedings = threshold_exceedings(energies).double()
        suspicious = exceedings < median(exceedings) / 2
        by_probes = [in_other_clusters(torch.cdist(ddif, ddif)) for ddif in self._division_differences(round)]
        views = [
            in_other_clusters(1 - cosines(bias_updates @ bias_updates.T)),
            in_other_clusters(torch.cdist(energies, energies)),
            torch.stack(by_probes).mean(0),
        ]
        together = in_other_clusters(torch.stack(views).mean(0)) == 0
        sizes, suspects = together.sum(1), (together & suspicious).sum(1)
        reasons = [
            f"trained on {classes:.0f} classes; {suspect} of the {size} in its cluster are suspicious"
            for classes, suspect, size in zip(exceedings.tolist(), suspects.tolist(), sizes.tolist(), strict=True)
        ]
        accepted = suspects.double() / sizes < self.tolerance
        return clipped_mean(round, accepted, float(median(round.norms)), exceedings, reasons)

    @torch.no_grad()
    def _division_differences(self, round: Round) -> Tensor:
        """DDif (seeds, n, classes): the mean ratio of an upload's probabilities to the global model's."""
        generator = torch.Generator().manual_seed(round.seed("deepsight"))
        shape = (PROBE_SEEDS * self.probes, *round.images.shape[1:])
        probes = torch.randint(256, shape, generator=generator, dtype=torch.uint8)

        def log_probabilities(weights: Weights) -> Tensor:
            round.network.load_state_dict(weights)
            logits: Tensor = round.network.head(round.network.embed(probes))
            return logits.cpu().double().log_softmax(1).view(PROBE_SEEDS, self.probes, -1)

        before = log_probabilities(round.base)
        log_ratios = ((log_probabilities(upload.weights) - before).nan_to_num() for upload in round.uploads)
        return torch.stack([ratios.clamp(max=LARGEST_LOG_RATIO).exp().mean(1) for ratios in log_ratios], dim=1)
