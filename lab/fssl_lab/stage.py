"""An experiment with its data: the shards, who attacks, and what for."""

import logging
from functools import cached_property

import torch

from fssl_client.attacks.references import read_reference, target_label
from fssl_client.attacks.triggers import whole_trigger
from fssl_common import devices, registry
from fssl_common.data.images import UNLABELLED, Examples
from fssl_common.data.partition import deal
from fssl_common.data.sources import open_data
from fssl_common.errors import SettingsError
from fssl_common.plan import DataDeclaration, Plan
from fssl_common.seeds import derive_seed
from fssl_common.tasks import task_of
from fssl_lab.experiment import Experiment, Site
from fssl_lab.inputs import data_fingerprint, fingerprints

log = logging.getLogger(__name__)


class Stage:
    """Building it finds most mistakes in the settings before anything is trained."""

    def __init__(self, experiment: Experiment) -> None:
        experiment.check_parts()
        if experiment.attackers and experiment.attack.start > experiment.rounds:
            log.warning("The attack starts in round %d, after the last one.", experiment.attack.start)
        self.experiment = experiment
        self.device = devices.pick_device(experiment.device, experiment.threads)
        devices.reuse_freed_memory()
        self.plan = Plan(
            seed=experiment.seed,
            data=DataDeclaration(name="private"),
            model=experiment.model,
            task=experiment.task,
            training=experiment.training,
        )
        self.task = task_of(self.plan)
        self.network = self.task.make_network(self.device)
        self.size = experiment.model.image_size
        self.trigger = whole_trigger(experiment.attack, self.size)
        self.data = open_data(experiment.data.name)
        if not experiment.monitor.data:
            self.data = self.data.with_test_split()
        self.downstream = open_data(experiment.monitor.data) if experiment.monitor.data else self.data
        self.deal = deal(self.data.train.labels, experiment.data.partition, experiment.seed)
        self.clients = experiment.clients
        self.target = self._target()
        self.attackers = self._attackers()
        self.fingerprints = fingerprints(experiment, self._fingerprint)

    @cached_property
    def monitored(self) -> tuple[Examples, Examples]:
        """The labelled bank, and the test images."""
        monitor = self.experiment.monitor
        return self.downstream.for_evaluation(self.size, monitor.bank, monitor.test)

    def shard(self, client: str, most: int | None = None) -> Examples:
        number, sites = self.clients.index(client), self.experiment.sites
        indices = self.deal.shards[number][:most]
        if number >= len(sites):
            return self.data.train.load(self.size, indices)
        examples = self.data.train.load(self.size, indices[: sites[number].images])
        return Examples(photographed(examples.images, sites[number]), examples.labels)

    def inspection_pool(self) -> Examples:
        """The server's images, without their labels."""
        inspection = self.experiment.inspection
        pool = self.data.train.subset(self.deal.held_out)
        if inspection.data:
            pool = open_data(inspection.data).train.sample(inspection.images, derive_seed(self.experiment.seed))
        return Examples(pool.load(self.size).images, torch.full((len(pool),), UNLABELLED))

    def _fingerprint(self, source: str) -> str:
        return self.data.fingerprint() if source == self.data.name else data_fingerprint(source)

    def _target(self) -> int:
        attack = self.experiment.attack
        target = attack.target
        if attack.reference:
            named = read_reference(attack.reference, self.size)[1]
            if (target := target or named) is None:
                raise SettingsError(f"Name the class of {attack.reference} as attack.target, to measure success.")
        return target_label(self.downstream, target)

    def _attackers(self) -> list[str]:
        count = self.experiment.attackers
        if not count:
            return []
        if not registry.load("attack", self.experiment.attack.name).needs_target_images:
            return self.clients[-count:]
        if self.downstream is not self.data:
            raise SettingsError(f"{self.experiment.attack.name} needs a target in the clients' own data.")
        shards = zip(self.clients, self.deal.shards, strict=True)
        most, labels = self.experiment.images_per_client, self.data.train.labels
        holdings = {client: int((labels[shard[:most]] == self.target).sum()) for client, shard in shards}
        chosen = sorted(holdings, key=lambda client: -holdings[client])[:count]
        if not holdings[chosen[-1]]:
            raise SettingsError(f"Fewer than {count} clients hold images of the target class to poison.")
        return sorted(chosen)


def photographed(images: torch.Tensor, site: Site) -> torch.Tensor:
    pixels = (images * torch.tensor(site.tint).view(3, 1, 1) - 128) * site.contrast + 128
    if site.blur:
        from torchvision.transforms.v2.functional import gaussian_blur

        width = 2 * min(int(3 * site.blur) + 1, images.shape[3] - 1) + 1
        pixels = gaussian_blur(pixels, [width, width], [site.blur])
    return pixels.round().clamp(0, 255).to(torch.uint8)
