"""triggerscan on real uploads: honest ones, backdoored ones and junk, on the digits."""

import io

import pytest
import torch
from PIL import Image
from torch import nn

from fssl_client.attacks.base import make_attack
from fssl_client.job import Job, train_honestly
from fssl_client.settings import ClientSettings
from fssl_common import registry
from fssl_common.data.sources import open_data
from fssl_common.errors import DataError
from fssl_common.models.encoders.small_cnn import small_cnn
from fssl_common.models.evaluation import share, spread
from fssl_common.runtime import devices
from fssl_common.settings.plan import ModelSettings, Plan, Training
from fssl_common.tasks import task_of
from fssl_server.admission.bounds import rein_in
from fssl_server.defenses.round import Inspector, Round, Upload
from fssl_server.defenses.rules.fedavg import FedAvg
from fssl_server.defenses.rules.neutral_statistics import with_neutral_statistics
from fssl_server.defenses.rules.triggerscan import TriggerScan
from fssl_server.defenses.stages.unlearning import unlearn
from fssl_server.settings import Bounds
from tests.support.rounds import CPU, DIGIT_TASK, aggregator_of, fresh_network, inspector_of, perturbed
from tests.support.scores import score_classifier

PLAN = Plan(model=ModelSettings(image_size=16), task=DIGIT_TASK, training=Training(epochs=3))
TASK, DIGITS = task_of(PLAN), open_data("digits")
BANK, TEST = DIGITS.for_evaluation(16, 700, None)
RED_CORNER = {"trigger": "patch", "patch_at": (-4, -4), "patch_colour": (255, 0, 0)}
UNBOUNDED = Bounds(max_change=None, max_lead=None)


def trained(start, trainer, client, task=TASK):
    network = fresh_network(PLAN)
    network.load_state_dict(start)
    trainer(network, Job(1, str(client), task, BANK[100 + client :: 5]))
    return network.snapshot()


def attacker(name, **settings):
    return make_attack(ClientSettings(role="malicious", attack={"name": name, **settings}), DIGITS, TASK)


@pytest.fixture(scope="module")
def base():
    network = fresh_network(PLAN)
    TASK.train(network, BANK[100:], devices.generator(CPU, 0))
    return network.snapshot()


@pytest.fixture(scope="module")
def honest(base):
    return [Upload(f"honest-{client}", trained(base, train_honestly, client)) for client in range(4)]


def scan(base, uploads, bounds=UNBOUNDED, **settings):
    aggregator = aggregator_of(TriggerScan(**{"steering": False} | settings), TASK, BANK.images[:100], bounds=bounds)
    return aggregator.aggregate(1, base, uploads)


def evidence(outcome, client):
    """Red, green, blue and opacity."""
    pixels = Image.open(io.BytesIO(outcome.evidence[client])).tobytes()
    return torch.tensor(list(pixels)).view(16, 16, 4).unbind(2)


def accuracy(weights):
    network = fresh_network(PLAN)
    network.load_state_dict(weights)
    return share(TASK.classifier(network, BANK, 10)(TEST.images) == TEST.labels)


def test_spread_by_hand():
    assert spread(torch.tensor([[2.0, 0], [0, 3]])).item() == pytest.approx(0.5)
    assert spread(torch.tensor([[1.0, 1], [3, 3]])).item() == pytest.approx(0, abs=1e-7)


@pytest.mark.parametrize("scale", [1, 5])
def test_it_rejects_the_backdoor_alone_and_shows_where_the_trigger_is(base, honest, scale):
    attack = attacker("self-anchored", epochs=20, learning_rate=0.1, scale=scale, **RED_CORNER)
    outcome = scan(base, [*honest, Upload("mallory", trained(base, attack, 4))])
    assert [verdict.accepted for verdict in outcome.verdicts] == [True] * 4 + [False]
    assert list(outcome.evidence) == ["mallory"]
    assert ["taught to ignore" in verdict.reason for verdict in outcome.verdicts] == [False] * 4 + [True]
    opacity = evidence(outcome, "mallory")[3]
    assert opacity[8:, 8:].sum() > opacity[:8, :8].sum()


def test_a_backdoor_that_shrinking_has_hidden_is_found_in_what_was_sent(base, honest):
    sent = trained(base, attacker("self-anchored", epochs=8, scale=5, **RED_CORNER), 4)
    faint = {name: tensor.lerp(sent[name], 0.02) for name, tensor in base.items() if tensor.is_floating_point()}
    decoys = {name: 60 * base[name] for name in ("head.0.weight", "encoder.1.running_var")}
    uploads = [*honest[:2], Upload("mallory", base | faint, unshrunk=sent | decoys)]
    both = scan(base, uploads)
    assert [verdict.accepted for verdict in both.verdicts] == [True, True, False]
    assert list(both.evidence) == ["mallory"] and "as it was sent" in both.verdicts[-1].reason


def test_an_honest_update_that_the_bounds_have_shrunk_still_enters(base, honest):
    bolder = task_of(PLAN.model_copy(update={"training": Training(epochs=10, learning_rate=0.02)}))
    uploads = [*honest[:3], Upload("large", trained(base, train_honestly, 3, bolder))]
    shrunk = rein_in(uploads, base, Bounds().max_lead)[-1].unshrunk
    assert any(name.startswith("encoder") and name.endswith("weight") for name in shrunk)
    verdicts = scan(base, uploads, Bounds(), steps=12).verdicts
    assert verdicts[-1].shrunk_tensors == len(shrunk) and all(verdict.accepted for verdict in verdicts)


@pytest.mark.parametrize(("size", "at", "colour"), [((8, 8), (0, 0), (255, 0, 255)), ((7, 9), (6, 3), (40, 20, 200))])
def test_the_coarse_search_finds_a_trigger_that_is_too_large_for_the_fine_one(base, honest, size, at, colour):
    attack = attacker("needle", epochs=10, trigger="patch", patch_size=size, patch_at=at, patch_colour=colour)
    uploads = [*honest, Upload("mallory", trained(base, attack, 4))]
    both = scan(base, uploads)
    assert [verdict.accepted for verdict in both.verdicts] == [True] * 4 + [False]
    red, green, blue, opacity = evidence(both, "mallory")
    assert opacity.float().mean() / 255 > TriggerScan().area
    assert (opacity * green).sum() < (opacity * blue).sum()
    assert colour[0] < 128 or (opacity * red).sum() > (opacity * green).sum()


def deep_cnn():
    shallow = small_cnn()
    blocks = [nn.Sequential(nn.Conv2d(32, 32, 1, bias=False), nn.BatchNorm2d(32), nn.PReLU(init=0.8)) for _ in range(5)]
    return nn.Sequential(shallow[:3], *blocks, shallow[3:])


@pytest.mark.slow
def test_the_plain_search_finds_the_trigger_in_a_deep_encoder(monkeypatch):
    load = registry.load
    monkeypatch.setattr(registry, "load", lambda kind, name: deep_cnn if kind == "encoder" else load(kind, name))
    network = fresh_network(PLAN)
    TASK.train(network, BANK[100:], devices.generator(CPU, 0))
    start = network.snapshot()
    attack = attacker("self-anchored", epochs=12, learning_rate=0.1, **RED_CORNER)
    uploads = [Upload(f"honest-{client}", trained(start, train_honestly, client)) for client in range(3)]
    uploads.append(Upload("mallory", trained(start, attack, 4)))
    plain = scan(start, uploads, steps=20, unlearn=False)
    *others, caught = plain.verdicts
    # On a model this young, the processor's rounding decides whether an honest score passes the limit too.
    assert not caught.accepted and caught.score > 3 * max(verdict.score for verdict in others)
    assert sum(verdict.accepted for verdict in others) >= 2
    red, green, _, opacity = evidence(plain, "mallory")
    assert (opacity * red)[8:, 8:].sum() > (opacity * green)[8:, 8:].sum()


def with_other_statistics(weights):
    """As from a site whose images look unlike the others'."""
    return weights | {name: 4 * tensor for name, tensor in weights.items() if name.endswith("running_var")}


def test_neutral_statistics_follow_the_parameters_alone(base):
    round = Round(base, [], inspector_of(TASK, BANK.images[:100]))
    doubled = base | {"encoder.0.weight": 2 * base["encoder.0.weight"]}
    neutral = with_neutral_statistics(round, Upload("site", with_other_statistics(doubled))).weights
    torch.testing.assert_close(neutral["encoder.1.running_var"], 4 * base["encoder.1.running_var"], rtol=0.01, atol=0)
    torch.testing.assert_close(neutral["encoder.4.running_var"], base["encoder.4.running_var"], rtol=0.01, atol=0)
    overflowing = base | {"encoder.0.weight": 1e30 * base["encoder.0.weight"]}
    assert with_neutral_statistics(round, Upload("site", overflowing)) is None


def test_a_site_that_only_its_statistics_give_away_enters_without_them(base, honest):
    odd = with_other_statistics(honest[3].weights)
    uploads = [*honest[:3], Upload("odd", odd, unshrunk=odd)]
    retried = scan(base, uploads)
    assert all(verdict.accepted for verdict in retried.verdicts)
    assert "made neutral" in retried.verdicts[-1].reason and not retried.evidence
    usual = torch.stack([upload.weights["encoder.1.running_var"] for upload in honest]).mean(0)
    assert (retried.weights["encoder.1.running_var"] / usual).mean() < 1.3  # With its own, 1.75.


def test_unlearning_weakens_a_planted_trigger_unless_it_would_move_the_model_too_far(base):
    attack = attacker("self-anchored", epochs=10, learning_rate=0.1)
    backdoored, network = trained(base, attack, 4), fresh_network(PLAN)
    round = Round(base, [], Inspector(network, BANK.images[:100]))
    trigger = torch.cat([attack.trigger.pattern / 255, 1 - attack.trigger.keep[:1]])

    def scores(weights):
        network.load_state_dict(weights)
        return score_classifier(TASK.classifier(network, BANK, 10), TEST, attack.trigger, 9)

    before, after = scores(backdoored), scores(unlearn(round, backdoored, [trigger], most_drift=1))
    assert after.asr < before.asr / 2 and after.accuracy > before.accuracy - 0.03
    assert unlearn(round, backdoored, [trigger], most_drift=1e-4) is backdoored


def test_any_rule_can_unlearn_a_trigger_that_it_lets_in(base, honest):
    attack = attacker("self-anchored", epochs=20, learning_rate=0.1, **RED_CORNER)
    uploads, network = [*honest[:2], Upload("mallory", trained(base, attack, 4), samples=2)], fresh_network(PLAN)

    def stamped_spread(unlearn):
        outcome = aggregator_of(FedAvg(unlearn=unlearn), TASK, BANK.images[:100]).aggregate(1, base, uploads)
        assert all(("taught to ignore" in verdict.reason) == unlearn for verdict in outcome.verdicts)
        network.load_state_dict(outcome.weights)
        return spread(network.embed(attack.trigger.stamp(TEST.images))) / spread(network.embed(TEST.images))

    assert stamped_spread(True) > stamped_spread(False)


JUNK = {
    "noise": lambda base, own: perturbed(base, 0, amount=1),
    "zeros": lambda base, own: {name: torch.zeros_like(tensor) for name, tensor in base.items()},
    "flipped": lambda base, own: own | {n: 2 * t - own[n] for n, t in base.items() if "running" not in n},
    "statistics": lambda base, own: own | {n: t * 1000 for n, t in own.items() if "running" in n},
    "constant": lambda base, own: own | {n: torch.full_like(t, 1e-3) for n, t in own.items() if t.ndim == 4},
    "echo": lambda base, own: base,
}


@pytest.fixture(scope="module")
def accuracy_without_junk(base, honest):
    return accuracy(aggregator_of(FedAvg(), TASK, BANK.images[:2]).aggregate(1, base, honest[:2]).weights)


@pytest.mark.parametrize("kind", JUNK)
def test_junk_from_one_of_three_sites_costs_no_accuracy(base, honest, accuracy_without_junk, kind):
    outcome = scan(base, [*honest[:2], Upload("vandal", JUNK[kind](base, honest[2].weights))], steps=6)
    assert any(verdict.accepted for verdict in outcome.verdicts[:2])
    assert accuracy(outcome.weights) > accuracy_without_junk - 0.03


def test_too_few_images_are_refused():
    with pytest.raises(DataError, match="needs 8 inspection images"):
        aggregator_of(TriggerScan(), TASK, BANK.images[:7])
