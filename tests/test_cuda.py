"""The CUDA path against the CPU's. These run only where there is a GPU."""

import pytest
import torch

from fssl_common import registry
from fssl_common.data.images import Examples
from fssl_common.runtime import devices
from fssl_common.settings.plan import Augmentation
from fssl_common.tasks import task_of
from fssl_common.tasks.augment import recolour, reframe
from fssl_lab.measure.device_check import RANDOMIZED
from fssl_server.defenses.base import make_defense
from fssl_server.defenses.round import Upload
from fssl_server.settings import Aggregation
from tests.support.experiments import run_toy
from tests.support.parties import fssl
from tests.support.rounds import CPU, PLAN, aggregator_of, fresh_network, images, perturbed

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
CUDA = torch.device("cuda")


def test_views_and_embeddings_agree():
    draws, pixels = torch.rand(14, 8, generator=torch.Generator().manual_seed(0)), images() / 255
    cpu, cuda = (
        recolour(reframe(pixels.to(d), Augmentation(), draws[:8].to(d)), Augmentation(), draws[8:].to(d)).cpu()
        for d in (CPU, CUDA)
    )
    torch.testing.assert_close(cuda, cpu, atol=1e-3, rtol=0)
    embeddings = fresh_network().on(CUDA).embed(images()).cpu()
    torch.testing.assert_close(embeddings, fresh_network().embed(images()), atol=1e-3, rtol=1e-2)


def test_training_never_waits_for_the_host():
    network, task, generator = fresh_network().on(CUDA), task_of(PLAN), devices.generator(CUDA, 0)
    examples = Examples(images(32), torch.zeros(32)).to(CUDA)
    first = task.train(network, examples, generator)
    torch.cuda.set_sync_debug_mode("error")
    try:
        last = task.train(network, examples, generator, epochs=50)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert last < first


# DeepSight needs labels.
@pytest.mark.parametrize("name", sorted(set(registry.registered("defense")) - {*RANDOMIZED, "deepsight"}))
def test_defenses_agree(name):
    base, settings = fresh_network().snapshot(), Aggregation(defense=name)
    uploads = [Upload(f"c{index}", perturbed(base, index, 0.005 * (index + 1))) for index in range(7)]
    cpu, cuda = (
        aggregator_of(make_defense(settings.defense), task_of(PLAN), images(25), device=device).aggregate(
            1, base, uploads
        )
        for device in (CPU, CUDA)
    )
    assert [v.accepted for v in cuda.verdicts] == [v.accepted for v in cpu.verdicts]
    assert cuda.model_kept == cpu.model_kept
    torch.testing.assert_close(cuda.weights, cpu.weights, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("launcher", "defense"), [("inline", "fltrust"), ("processes", "sentry")])
def test_an_experiment_ends_near_the_cpus(tmp_path, launcher, defense):
    cpu, cuda = (run_toy(tmp_path / d, device=d, launcher=launcher, defense=defense) for d in ("cpu", "cuda"))
    assert cuda["accuracy"] == pytest.approx(cpu["accuracy"], abs=0.15)


def test_the_gpu_check_passes_on_the_supervised_task():
    assert "ok      deepsight" in fssl("check-gpu", "dynamic")
