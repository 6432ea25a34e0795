"""A client without its network link: its images, its trainer, and one round of training."""

import logging

import safetensors.torch

from fssl_client.attacks.base import make_attack
from fssl_client.job import Job, Trainer, train_honestly
from fssl_client.settings import ClientSettings
from fssl_common import registry
from fssl_common.data.images import DataSet, Examples
from fssl_common.data.partition import deal
from fssl_common.data.sources import open_data
from fssl_common.errors import DataError, LinkError, SettingsError
from fssl_common.models.weights import serialize
from fssl_common.runtime import allocator, devices
from fssl_common.settings.plan import Plan
from fssl_common.tasks import task_of
from fssl_common.tasks.base import OnStep

log = logging.getLogger(__name__)


def _open_declared(source: str | None, plan: Plan) -> DataSet:
    """The digits are a toy: they never mix with someone's real images."""
    declared = plan.data.name
    if declared == "digits" and source not in (None, "digits"):
        raise SettingsError(
            "This federation trains on the built-in digits, so it cannot take your --data. Leave that out, "
            "or have the server started for private data: fssl-server --inspection-data PATH."
        )
    if declared == "private" and source is None:
        raise SettingsError("This federation trains on its clients' own images. Give yours as --data PATH.")
    if declared != "digits" and source == "digits":
        raise SettingsError(f"This federation trains on {declared} data, not on the built-in digits.")
    return open_data(source or declared, plan.model.window)


class Participant:
    """Whatever can fail over settings or files fails here, before the client joins."""

    def __init__(self, settings: ClientSettings, plan: Plan) -> None:
        self.plan, self._settings = plan, settings
        self.device = devices.pick_device(settings.device, settings.threads)
        allocator.reuse_freed_memory()
        registry.load("encoder", plan.model.encoder)
        self._task = task_of(plan)
        self._data = self._task.adopt(_open_declared(settings.data, plan))
        self._trainer: Trainer = train_honestly
        if settings.role == "malicious":
            self._trainer = make_attack(settings, self._data, plan)
        self._examples: Examples | None = None
        if settings.shard is not None or settings.data not in (None, plan.data.name):
            self._load(settings.shard)

    @property
    def samples(self) -> int:
        return len(self._examples) if self._examples else 0

    def take_seat(self, seat: int) -> None:
        """A client with neither images nor a shard of its own gets the shard of its seat."""
        if self._examples is None:
            self._load(seat % self.plan.data.partition.shards)

    def train(self, model_file: bytes, round_number: int, on_step: OnStep | None = None) -> bytes:
        assert self._examples is not None
        network = self._task.make_network(self.device)
        try:
            network.load_state_dict(safetensors.torch.load(model_file))
        except (RuntimeError, safetensors.SafetensorError) as error:
            encoder = self.plan.model.encoder
            raise LinkError(f"The server's model does not fit this client's {encoder!r}: {error}") from error
        self._trainer(network, Job(round_number, self._settings.id, self._task, self._examples, on_step))
        return serialize(network.state_dict())

    def _load(self, shard: int | None) -> None:
        split, partition, source = self._data.train, self.plan.data.partition, self._data.name
        if shard is not None:
            if shard >= partition.shards:
                raise SettingsError(f"There is no shard {shard}: they are 0 to {partition.shards - 1}.")
            split = split.subset(deal(split.labels, partition, self.plan.seed).shards[shard])
            source = f"shard {shard} of {source}"
        if len(split) < self._task.min_images:
            raise DataError(f"Training needs at least {self._task.min_images} images; {source} has {len(split)}.")
        self._examples = split.load(self.plan.model.image_size).to(self.device)
        log.info("Loaded %d images from %s. Device: %s.", len(split), source, devices.describe(self.device))
