"""The defense on a module that fssl has never seen."""

import copy

import pytest
import torch
from torch import nn

import fssl
from fssl_common import registry
from fssl_common.models.bare_module import wrap
from tests.support.rounds import BRIEF, perturbed, same_weights


class Stranger(nn.Module):
    """Grey, normalized and not square at its input, with a frozen layer, tied weights and a map for an output."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, 4, 3, 2).requires_grad_(False)
        self.body = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.GELU(), nn.Dropout(), nn.Conv2d(4, 4, 1))
        self.body[4].weight = self.body[0].weight

    def forward(self, images):
        return self.body(self.stem(images)).view(len(images), 2, -1)


torch.manual_seed(0)
MODULE, IMAGES = Stranger(), 3 * torch.randn(10, 1, 10, 14)
BASE = copy.deepcopy(MODULE.state_dict())
UPLOADS = {name: perturbed(BASE, seed, 0.002) for seed, name in enumerate(["north", "south", "east", "west", "middle"])}
WITHOUT_A_TASK = [name for name in registry.registered("defense") if not registry.load("defense", name).needs_task]


@pytest.mark.parametrize("name", WITHOUT_A_TASK)
def test_every_rule_that_needs_no_task_runs(name):
    before = copy.deepcopy([BASE, MODULE.state_dict(), *UPLOADS.values()])
    settings = {"secret": "s", "defense": BRIEF.get(name, {})}
    result = fssl.Aggregator(MODULE, images=IMAGES, defense=name, settings=settings).aggregate(BASE, UPLOADS)
    assert list(result.verdicts) == list(UPLOADS) and any(v.accepted for v in result.verdicts.values())
    assert all(map(same_weights, before, [BASE, MODULE.state_dict(), *UPLOADS.values()]))
    weights = result.weights
    copy.deepcopy(MODULE).load_state_dict(weights)
    assert torch.equal(weights["stem.weight"], BASE["stem.weight"])
    assert torch.equal(weights["body.4.weight"], weights["body.0.weight"])
    assert not torch.equal(weights["body.0.weight"], BASE["body.0.weight"])


def test_the_module_gets_the_images_as_they_were_given():
    seen, module = [], Stranger()
    module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    fssl.Aggregator(module, IMAGES, "fedavg")
    torch.testing.assert_close(seen[0], IMAGES[:2], atol=float(IMAGES.max() - IMAGES.min()) / 500, rtol=0)


@pytest.mark.parametrize("name", ["triggerscan", "krum", "fedavg"])
def test_a_bad_upload_among_three_costs_the_others_nothing(name):
    uploads = {"north": UPLOADS["north"], "south": UPLOADS["north"], "bad": {"body.0.bias": torch.zeros(4)}}
    result = fssl.Aggregator(MODULE, IMAGES, name).aggregate(BASE, uploads)
    assert "tensors are missing" in result.verdicts["bad"].reason and not result.verdicts["bad"].accepted
    torch.testing.assert_close(result.weights["body.0.bias"], UPLOADS["north"]["body.0.bias"])


def test_settings_and_sample_counts_arrive():
    kept = fssl.Aggregator(MODULE, defense="multi-krum", settings={"defense.f": 1}).aggregate(BASE, UPLOADS).verdicts
    assert sum(verdict.accepted for verdict in kept.values()) == 4
    two = {name: UPLOADS[name] for name in ("north", "south")}
    verdicts = fssl.Aggregator(MODULE, defense="fedavg").aggregate(BASE, two, {"north": 10, "south": 15}).verdicts
    assert [verdict.weight for verdict in verdicts.values()] == [0.4, 0.6]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ((MODULE, IMAGES, "fltrust"), "cannot judge a bare module"),
        ((MODULE, None), "needs 8 inspection images"),
        ((MODULE, IMAGES[0]), "Give the images as"),
        ((MODULE, IMAGES.expand(-1, 3, -1, -1)), "cannot take images"),
        ((MODULE, IMAGES, "krum", {"defense.g": 1}), "Did you mean 'defense.f'"),
        ((BASE, IMAGES), "torch.nn.Module"),
    ],
)
def test_bad_arguments_are_named(arguments, complaint):
    with pytest.raises(fssl.FsslError, match=complaint):
        fssl.Aggregator(*arguments)


def test_a_round_that_the_rule_cannot_run_on_is_named():
    aggregator = fssl.Aggregator(MODULE, defense="krum")
    with pytest.raises(fssl.FsslError, match="needs 3 uploads"):
        aggregator.aggregate(BASE, {"north": UPLOADS["north"]})
    with pytest.raises(fssl.FsslError, match="dict of state dicts"):
        aggregator.aggregate(BASE, list(UPLOADS.values()))
    with pytest.raises(fssl.FsslError, match="no count for east"):
        aggregator.aggregate(BASE, UPLOADS, {"north": 1})
    with pytest.raises(fssl.FsslError, match="no state dict of the module"):
        aggregator.aggregate({}, UPLOADS)


def test_its_memory_outlasts_a_restart():
    unbroken, resumed = (fssl.Aggregator(MODULE, defense="foolsgold", settings={"secret": "s"}) for _ in range(2))
    unbroken.aggregate(BASE, UPLOADS)
    resumed.restore(unbroken.state())
    twins = dict.fromkeys(("north", "south"), UPLOADS["west"]) | {"east": UPLOADS["east"]}
    assert resumed.aggregate(BASE, twins).verdicts == unbroken.aggregate(BASE, twins).verdicts


def test_a_classifier_is_judged_on_the_layer_that_is_named():
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 7), torch.nn.Linear(7, 2))
    network, pixels = wrap(module, torch.rand(3, 3, 4, 4), torch.device("cpu"), "1")
    assert torch.allclose(network.embed(pixels), module[:2](pixels / 255), atol=1e-6)
    with pytest.raises(fssl.FsslError, match="layer"):
        fssl.Aggregator(module, embedding="features")
