"""Where the time of a round and of a training step goes: their parts, each timed alone."""

import safetensors.numpy
import torch

from benchmarks.measuring import Row, in_turns
from benchmarks.rules import Case
from benchmarks.training import CPU, PLAN
from fssl_common.data.images import Examples
from fssl_common.models.weights import serialize
from fssl_common.runtime import allocator
from fssl_common.runtime.files import write_atomically
from fssl_common.settings.plan import Augmentation
from fssl_common.tasks import task_of
from fssl_common.tasks.augment import augment
from fssl_common.tasks.simclr import contrastive_loss
from fssl_common.wire import federation_pb2 as pb
from fssl_common.wire.chunks import cut, sha256
from fssl_server.admission.checks import Admission
from fssl_server.defenses.aggregator import Aggregator
from fssl_server.defenses.rules.fedavg import FedAvg
from fssl_server.settings import Aggregation, Bounds


def rows(whole, parts, repeats):
    """`parts` gives each one's work, and how often the whole does it."""
    times = in_turns(repeats, *(work for work, _ in parts.values()))
    costs = {name: 1000 * count * time for (name, (_, count)), time in zip(parts.items(), times, strict=True)}
    return [Row(name, cost, whole, sum(costs.values()), "ms") for name, cost in costs.items()]


def of_a_round(setup):
    """On one thread. gRPC's own transport is the bare round, less its two hashes."""
    torch.set_num_threads(1)
    case, path = Case(setup.folder), setup.folder / "0"
    file, admission = path.read_bytes(), Admission(case.inspector, Bounds(), path.read_bytes())
    aggregator = Aggregator(Aggregation(), FedAvg(), case.inspector)
    uploads = [admission.read(u.client, 1, setup.folder / u.client, case.base) for u in case.uploads]

    def through_protobuf():
        for data in cut(file):
            assert pb.Chunk.FromString(pb.Chunk(data=data).SerializeToString()).data

    def commit():
        model = serialize(case.base)
        sha256(model)
        for name in ("kept", "newest"):
            write_atomically(setup.folder / name, model)

    parts = {
        "SHA-256: download, and both ends of the upload": (lambda: sha256(file), 30),
        "protobuf's copies, both ways": (through_protobuf, 20),
        "the clients' arrays": (lambda: safetensors.numpy.save(safetensors.numpy.load(file)), 10),
        "spooling to disk": (lambda: (setup.folder / "spool").write_bytes(file), 10),
        "admission": (lambda: admission.read("", 1, path, case.base), 10),
        "bounds, mean and health check": (lambda: aggregator.aggregate(1, case.base, uploads), 1),
        "the commit": (commit, 1),
    }
    return rows("these parts of a round", parts, setup.repeats)


def of_a_step(setup):
    """What a step of the small CNN does beside the model's own work."""
    allocator.reuse_freed_memory()
    network, generator = task_of(PLAN).make_network(CPU), torch.Generator()
    network.encoder = torch.nn.Identity()
    examples = Examples(torch.randint(256, (512, 3, 32, 32), dtype=torch.uint8), torch.zeros(512))
    batch, projections = torch.arange(PLAN.training.batch_size), torch.randn(64, 64, requires_grad=True)
    pairs = examples.images[:64]
    views = pairs / 255
    parts = {
        "taking the batch": (lambda: examples[batch].images.repeat(2, 1, 1, 1), 1),
        "the views": (lambda: augment(pairs, Augmentation(), generator), 1),
        "normalizing": (lambda: network(views), 1),
        "the loss": (lambda: contrastive_loss(projections, 0.5).backward(), 1),
    }
    return rows("these parts of a step", parts, 50 * setup.repeats)


def parts(setup):
    return [*of_a_step(setup), *of_a_round(setup)]
