"""An experiment with its data: the shards, who attacks, and what for."""

import logging
from functools import cached_property
from pathlib import Path

import torch

from fssl_client.attacks.base import checked_attack
from fssl_client.attacks.learner import TriggerLearner
from fssl_client.memory import Memory
from fssl_client.triggers.base import Trigger
from fssl_common import registry
from fssl_common.data.images import Examples
from fssl_common.data.partition import deal
from fssl_common.data.sources import open_data
from fssl_common.errors import SettingsError
from fssl_common.runtime import devices
from fssl_common.runtime.seeds import derive_seed
from fssl_common.runtime.tensorboard import require_tensorboard
from fssl_common.settings.plan import Plan
from fssl_common.tasks import settled, task_of
from fssl_lab.experiment.goals import Goal, Goals
from fssl_lab.experiment.inputs import data_fingerprint, definition_of, fingerprints
from fssl_lab.experiment.settings import Experiment, Site

log = logging.getLogger(__name__)


class Setup:
    """Building it finds most mistakes in the settings before anything is trained."""

    def __init__(self, experiment: Experiment) -> None:
        experiment.check_parts()
        if experiment.tensorboard:
            require_tensorboard()
        if experiment.attackers and experiment.attack.start > experiment.rounds:
            log.warning("The attack starts in round %d, after the last one.", experiment.attack.start)
        self.experiment = experiment
        self.device = devices.pick_device(experiment.device, experiment.threads)
        self.size = experiment.model.image_size
        data = open_data(experiment.data.name, experiment.model.window)
        shared = {key: getattr(experiment, key) for key in Plan.model_fields}
        self.plan = settled(Plan.model_validate(shared | {"data": "private"}), lambda: data.classes)
        self.task = task_of(self.plan)
        self.network = self.task.make_network(self.device)
        if experiment.monitor.data:
            monitored = open_data(experiment.monitor.data, experiment.model.window)
            self.data, self.downstream = self.task.adopt(data), self.task.adopt(monitored)
            self.downstream.with_test_split()  # It says so if there are no labels.
        else:
            self.data = self.downstream = self.task.adopt(data).with_test_split()
        self.deal = deal(self.data.train.labels, experiment.data.partition, experiment.seed)
        self.clients = experiment.clients
        self.goals = Goals(experiment.attack, self.downstream, self.size)
        self.target = self.goals.first[0].target
        self.attackers = self._attackers()
        self.fingerprints = fingerprints(experiment, self._fingerprint)
        self.definition = definition_of(experiment, self.fingerprints, self.device.type)

    @cached_property
    def monitored(self) -> tuple[Examples, Examples]:
        """The labelled bank, and the test images."""
        monitor = self.experiment.monitor
        return self.downstream.for_evaluation(self.size, monitor.bank, monitor.test)

    def trigger(self, goal: Goal, run_dir: Path, round_number: int) -> Trigger:
        """The goal's, or what the first attacker has made of it by the end of that round."""
        if not self.attackers or not isinstance(attack := checked_attack(self.experiment.attack), TriggerLearner):
            return goal.trigger
        memory = Memory(run_dir / "parties" / self.attackers[0] / "state")
        return attack.trigger_after(round_number, goal.trigger, self.size, memory)

    def shard(self, client: str, most: int | None = None) -> Examples:
        number, sites = self.clients.index(client), self.experiment.sites
        indices = self.deal.shards[number][:most]
        if number >= len(sites):
            return self.data.train.load(self.size, indices)
        examples = self.data.train.load(self.size, indices[: sites[number].images])
        return Examples(photographed(examples.images, sites[number]), examples.labels)

    def inspection_pool(self) -> Examples:
        """The server's images, with no labels but the task's own classes."""
        inspection, classes = self.experiment.inspection, self.task.class_names
        if not inspection.data:
            return self.data.with_classes(classes).train.load(self.size, self.deal.held_out)
        pool = open_data(inspection.data, self.plan.model.window).with_classes(classes).train
        return pool.sample(inspection.images, derive_seed(self.experiment.seed)).load(self.size)

    def _fingerprint(self, source: str) -> str:
        return self.data.fingerprint() if source == self.data.name else data_fingerprint(source)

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
