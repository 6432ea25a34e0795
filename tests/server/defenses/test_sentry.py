"""The default defense on real uploads, on the digits."""

import pytest
import safetensors.torch
import torch
from torch.nn import functional

from fssl_client.job import train_honestly
from fssl_common.data.images import Examples
from fssl_common.models.weights import serialize, under
from fssl_common.runtime import devices
from fssl_server.defenses.round import Upload
from fssl_server.defenses.rules.fedavg import FedAvg
from fssl_server.defenses.rules.sentry import screening
from fssl_server.defenses.rules.sentry.casebook import Case
from fssl_server.defenses.rules.sentry.rule import Sentry
from tests.common.tasks.test_methods import ready
from tests.server.defenses.test_triggerscan import (
    BANK,
    PLAN,
    RED_CORNER,
    TASK,
    TEST,
    UNBOUNDED,
    attacker,
    base,
    evidence,
    honest,
    trained,
)
from tests.support.rounds import CPU, aggregator_of, fresh_network, images, same_weights
from tests.support.scores import score_classifier

__all__ = ["base", "honest"]
VIT = {"encoder": "timm:test_vit"}


@pytest.fixture(scope="module")
def backdoored(base):
    attack = attacker("full-budget", epochs=15, **RED_CORNER)
    return Upload("mallory", trained(base, attack, 4)), attack.trigger


def aggregator(defense):
    return aggregator_of(defense, TASK, BANK.images[:100], bounds=UNBOUNDED)


def scores(weights, trigger):
    network = fresh_network(PLAN)
    network.load_state_dict(weights)
    return score_classifier(TASK.classifier(network, BANK, 10), TEST, trigger, 9)


def test_two_searches_find_the_attacker_and_its_mark_then_names_an_accomplice(base, honest, backdoored):
    first = aggregator(Sentry(searches=2, repair=False, steering=False))
    outcome = first.aggregate(1, base, [*honest, backdoored[0]])
    assert [verdict.client for verdict in outcome.verdicts if not verdict.accepted] == ["mallory"]
    opacity = evidence(outcome, "mallory")[3].float()
    assert opacity[-6:, -6:].mean() > 2 * opacity.mean()
    resumed = aggregator(Sentry(searches=0, repair=False, steering=False))
    resumed.restore(safetensors.torch.load(serialize(first.state())))
    accomplice = Upload("trudy", trained(base, attacker("full-budget", epochs=15, **RED_CORNER), 3))
    verdicts = resumed.aggregate(2, base, [*honest, accomplice]).verdicts
    assert [verdict.client for verdict in verdicts if not verdict.accepted] == ["trudy"]


def test_the_repair_removes_a_backdoor_that_no_search_has_found(base, backdoored):
    upload, trigger = backdoored
    before = scores(upload.weights, trigger)
    after = scores(aggregator(FedAvg(repair=True)).aggregate(1, base, [upload]).weights, trigger)
    assert before.asr > 0.9 and after.asr < 0.2 and after.accuracy > before.accuracy - 0.03


def test_the_repair_holds_marks_to_its_anchor_after_a_restart_too(base, honest, backdoored):
    upload, trigger = backdoored
    (first := aggregator(FedAvg(repair=True, repair_steps=1))).aggregate(1, base, honest)
    resumed, fresh = (aggregator(FedAvg(repair=True)) for _ in range(2))
    resumed.restore(safetensors.torch.load(serialize(first.state())))
    # The backdoor is already in the global model, and the round's upload is honest.
    later = [Upload("0", trained(upload.weights, train_honestly, 0))]
    anchored, unanchored = (
        scores(each.aggregate(2, upload.weights, later).weights, trigger) for each in (resumed, fresh)
    )
    assert anchored.asr < 0.2 and unanchored.asr > 0.8


def test_a_model_that_has_moved_far_becomes_the_anchor(base, honest):
    repairing, untrained = aggregator(FedAvg(repair=True, repair_steps=1)), fresh_network(PLAN).snapshot()
    repairing.aggregate(1, untrained, honest)
    assert same_weights(under("repair/", repairing.state()), untrained)
    repairing.aggregate(2, base, honest)
    assert same_weights(under("repair/", repairing.state()), base)


def test_it_runs_on_two_uploads_and_says_what_is_off(base, honest, backdoored):
    ours, theirs = aggregator(Sentry(repair_steps=2)).aggregate(1, base, [honest[0], backdoored[0]]).verdicts
    assert ours.accepted and not theirs.accepted and "need a majority are off" in ours.reason


def test_junk_is_rejected_and_the_searches_take_turns_however_many_uploads_there_are(base, honest, monkeypatch):
    searched, real = [], screening.Screen.searches
    monkeypatch.setattr(screening.Screen, "searches", lambda self, aimed: searched.append(aimed) or real(self, aimed))
    sentry = aggregator(Sentry(searches=2, steps=1, repair=False, steering=False))
    gentle = {name: base[name].lerp(t, 0.1) if t.ndim else t for name, t in honest[0].weights.items()}
    junk = gentle | {"encoder.1.running_var": 1000 * base["encoder.1.running_var"]}
    uploads = [*(Upload(str(number), gentle) for number in range(5)), Upload("junk", junk)]
    for number in range(1, 5):
        verdicts = sentry.aggregate(number, base, uploads).verdicts
    assert [verdict.client for verdict in verdicts if not verdict.accepted] == ["junk"]
    assert {len(aimed) for aimed in searched} == {2}
    assert {reading.upload.client for aimed in searched for reading in aimed} >= set("01234")


@pytest.mark.parametrize(
    ("shares_of_the_limit", "rejected"),
    [
        ([0.4] * 6, "......"),
        ([9, 0, 0], "x.."),
        ([0.7] * 4, "..xx"),
        ([0.9, 0, 0.9, 0], "...."),
        ([9, 0.6, 0.4], "xx."),
    ],
)
def test_evidence_adds_up_and_fades(shares_of_the_limit, rejected):
    case, seen = Case(), ""
    for share in shares_of_the_limit:
        case.add(share)
        seen += ".x"[case.convicted]
    assert seen == rejected


def test_noise_never_repairs(base, honest):
    noisy, plain = (
        aggregator_of(FedAvg(repair=repair), TASK, BANK.images[:8], inspection={"data": "noise"})
        for repair in (True, False)
    )
    assert same_weights(*(each.aggregate(1, base, honest).weights for each in (noisy, plain)))


@pytest.mark.parametrize(
    ("name", "model"),
    [("byol", {}), ("moco", {}), ("simsiam", {}), ("mae", VIT), ("simclr", VIT | {"lora": 2})],
)
def test_it_repairs_the_trained_tensors_under_every_task_and_leaves_the_frozen_ones(name, model):
    task, network = ready(name, {"image_size": 32} | model)
    start, pictures, uploads = network.snapshot(), functional.interpolate(images(12), 32), []
    for number in range(3):
        task.begin(network, start)
        task.train(network, Examples(pictures[number::3], torch.zeros(4)), devices.generator(CPU, number), 2)
        uploads.append(Upload(str(number), network.part(network.snapshot(), "shared")))
    plain, repaired = (
        aggregator_of(Sentry(steps=3, **repair), task, pictures).aggregate(1, start, uploads)
        for repair in ({"repair": False}, {"repair_steps": 2})
    )
    changed = {name for name in start if not torch.equal(plain.weights[name], repaired.weights[name])}
    assert repaired.model_kept is None and changed and changed <= network.encoder_parameters().keys()
