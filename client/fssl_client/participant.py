"""A client without its network link: its images, its trainer, and one round of training."""

import logging
import math
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import safetensors.torch

from fssl_client.attacks.base import make_attack
from fssl_client.job import Job, Trainer, check_in_place, train_honestly
from fssl_client.memory import Memory
from fssl_client.settings import ClientSettings
from fssl_common import registry
from fssl_common.data.images import Examples
from fssl_common.data.partition import deal
from fssl_common.data.sources import open_data
from fssl_common.data.streams import Stream, load_or_stream
from fssl_common.data.torch_datasets import open_dataset
from fssl_common.errors import DataError, LinkError, RoundError, SettingsError
from fssl_common.models.updates import halved
from fssl_common.models.weights import Weights, layout_mismatch, prefixed, serialize, under
from fssl_common.runtime import devices
from fssl_common.settings.plan import Plan
from fssl_common.tasks import task_of
from fssl_common.tasks.batches import OnStep
from fssl_common.wire.chunks import sha256

log = logging.getLogger(__name__)

LOCAL = "local"


def _check_declared(source: str | None, plan: Plan) -> None:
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


class Participant:
    """Whatever can fail over settings or files fails here, before the client joins."""

    def __init__(
        self, settings: ClientSettings, plan: Plan, dataset: Any = None, trainer: Trainer = train_honestly
    ) -> None:
        """`dataset` is a torch Dataset, in place of `settings.data`."""
        self.plan, self._settings, self._trainer = plan, settings, trainer
        self.device = devices.pick_device(settings.device, settings.threads)
        try:
            registry.load("encoder", plan.model.encoder)
            registry.load("task", plan.task.name)
        except SettingsError as error:
            raise SettingsError(f"This federation needs a plug-in, as --plugin FILE.py:Name. {error}") from error
        self._task = task_of(plan)
        _check_declared(settings.data if dataset is None else "a Dataset", plan)
        labelled = self._task.uses_labels or settings.role == "malicious"
        data = (
            open_data(settings.data or plan.data.name, plan.model.window)
            if dataset is None
            else open_dataset(dataset, labelled)
        )
        self._data = self._task.adopt(data)
        if settings.role == "malicious":
            self._trainer = make_attack(settings, self._data, self._task)
        self._examples: Examples | None = None
        self.loss: float | None = None
        """Of the last training."""
        self._fixed: Weights = {}
        self._memory = Memory(None)
        if settings.shard is not None or dataset is not None or settings.data not in (None, plan.data.name):
            self._load(settings.shard)

    @property
    def samples(self) -> int:
        """How many images a round trains on."""
        training, count = self.plan.training, len(self._examples) if self._examples else 0
        return min(count, training.max_steps * training.batch_size) if training.max_steps else count

    def take_seat(self, seat: int) -> None:
        """A client with neither images nor a shard of its own gets the shard of its seat."""
        if self._examples is None:
            self._load(seat % self.plan.data.partition.shards)

    def enter(self, federation: str, fixed_file: bytes | None) -> None:
        """`fixed_file` holds the tensors that travel only once."""
        self._fixed = safetensors.torch.load(fixed_file) if fixed_file else {}
        # Under a random id, a restart is another client.
        default = Path("runs/clients", self._settings.id) if "id" in self._settings.model_fields_set else None
        home = self._settings.state_dir or default
        self._memory = Memory(home / f"task-{sha256(federation.encode())[:16]}" if home else None)

    def train(self, model_file: bytes, round_number: int, on_step: OnStep | None = None) -> bytes:
        """From the shared tensors of the global model to those of the upload."""
        try:
            return self._train(model_file, round_number, on_step)
        except (MemoryError, RuntimeError) as error:
            if not devices.is_shortage(error):
                raise
            remedy = "Free memory here, or have the operator lower training.batch_size"
            raise RoundError(f"This machine failed in training: {error!r:.300}. {remedy}.") from error
        finally:
            devices.release(self.device)

    def own_model(self, model_file: bytes) -> Weights:
        """A whole global model, with this client's own local tensors."""
        return safetensors.torch.load(model_file) | under("network.", self._memory.before(sys.maxsize, LOCAL) or {})

    def _train(self, model_file: bytes, round_number: int, on_step: OnStep | None) -> bytes:
        assert self._examples is not None
        network, kept = self._task.make_network(self.device), self._memory.before(round_number, LOCAL) or {}
        try:
            weights = network.whole(self._fixed, under("network.", kept), safetensors.torch.load(model_file))
        except (KeyError, safetensors.SafetensorError) as error:
            raise LinkError(f"The server's model cannot be read: {error!r:.200}") from error
        if problem := layout_mismatch(network.state_dict(), weights):
            raise LinkError(f"The server's model does not fit this client's {self.plan.model.encoder!r}: {problem}.")
        self._task.begin(network, weights)
        if network.local is not None and kept:
            network.local.load_state_dict(under("local.", kept))
        # The images leave a GPU between rounds, since other clients may share it.
        job = Job(round_number, self._settings.id, self._task, self._examples.to(self.device), on_step)
        check_in_place(self._trainer(network, job), network)
        trained, self.loss = network.state_dict(), fmean(job.losses) if job.losses else None
        local = prefixed("network.", network.part(trained, "local"))
        local |= prefixed("local.", {} if network.local is None else network.local.state_dict())
        if local:
            self._memory.keep_for(round_number, LOCAL, {name: t.to("cpu", copy=True) for name, t in local.items()})
        shared = network.part(trained, "shared")
        return serialize(halved(shared, weights) if self.plan.training.bfloat16_updates else shared)

    def _load(self, shard: int | None) -> None:
        split, partition, source = self._data.train, self.plan.data.partition, self._data.name
        if shard is not None:
            if shard >= partition.shards:
                raise SettingsError(f"There is no shard {shard}: they are 0 to {partition.shards - 1}.")
            split = split.subset(deal(split.labels, partition, self.plan.seed).shards[shard])
            source = f"shard {shard} of {source}"
        if len(split) < self._task.min_images:
            raise DataError(f"Training needs at least {self._task.min_images} images; {source} has {len(split)}.")
        # An attack stamps and embeds all of its images at once.
        room = math.inf if self._settings.role == "malicious" else self._settings.memory_gib * 2**30
        self._examples = load_or_stream(split, self.plan.model.image_size, room)
        verb = "Streaming" if isinstance(self._examples, Stream) else "Loaded"
        log.info("%s %d images from %s. Device: %s.", verb, len(split), source, devices.describe(self.device))
