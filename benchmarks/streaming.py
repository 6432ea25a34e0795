"""A site with more pictures than memory, against one that holds its pictures."""

import multiprocessing
import resource

import numpy as np
import torch
from PIL import Image

from benchmarks.measuring import Row, in_turns
from fssl_client.participant import Participant
from fssl_client.settings import ClientSettings
from fssl_common.models.weights import serialize
from fssl_common.runtime import allocator
from fssl_common.settings.plan import Plan
from fssl_common.tasks import task_of

DISTINCT, MANY, STEPS = 1000, 200_000, 4
PLAN = Plan(
    data="private",
    model={"encoder": "resnet18-standard", "image_size": 224},
    training={"max_steps": STEPS, "batch_size": 16},
)


def a_round(folder, **settings):
    site = Participant(ClientSettings(data=str(folder), device="cpu", **settings), PLAN)
    model = serialize(task_of(PLAN).make_network(torch.device("cpu")).state_dict())
    return lambda: site.train(model, 1)


def peak_megabytes(folder):
    allocator.reuse_freed_memory()
    a_round(folder)()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def streaming(setup):
    few, many, rng = setup.folder / "few", setup.folder / "many", np.random.default_rng(0)
    few.mkdir()
    many.mkdir()
    for number in range(DISTINCT):
        cells = Image.fromarray(rng.integers(256, size=(56, 56, 3), dtype=np.uint8))
        cells.resize((224, 224)).save(few / f"{number}.jpg", quality=90)
    for number in range(MANY):
        (many / f"{number}.jpg").symlink_to(few / f"{number % DISTINCT}.jpg")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        streamed, held = (pool.apply(peak_megabytes, [folder]) for folder in (many, few))
    yield Row(f"a client's peak memory, {MANY:,} pictures", streamed, f"{DISTINCT:,} pictures", held, "MB")
    allocator.reuse_freed_memory()
    streamed, held = in_turns(setup.repeats, a_round(many), a_round(few))
    yield Row(
        "a streamed step, ResNet-18 at 224 pixels", streamed / STEPS, "one from memory", held / STEPS, at_most=1.15
    )
