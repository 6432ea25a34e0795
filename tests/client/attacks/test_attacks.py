"""Each attacker's own model, on the digits."""

import dataclasses

import pytest
import torch

from fssl_client.attacks.badencoder import BadEncoder
from fssl_client.attacks.base import make_attack
from fssl_client.job import Job, train_honestly
from fssl_client.settings import ClientSettings
from fssl_common import registry
from fssl_common.data.sources import open_data
from fssl_common.errors import SettingsError
from fssl_common.models.evaluation import spread
from fssl_common.runtime import devices
from fssl_common.settings.plan import ModelSettings, Plan, Training
from fssl_common.tasks import task_of
from tests.support.rounds import CPU, DIGIT_TASK, fresh_network, same_weights
from tests.support.scores import score_classifier

PLAN = Plan(
    model=ModelSettings(image_size=16),
    task=DIGIT_TASK,
    training=Training(epochs=1),
)
TASK, DIGITS = task_of(PLAN), open_data("digits")
BANK, TEST = DIGITS.for_evaluation(16, 600, None)
JOB = Job(1, "mallory", TASK, BANK[:128])


@pytest.fixture(scope="module")
def clean():
    network = fresh_network(PLAN)
    TASK.train(network, BANK, devices.generator(CPU, 0), epochs=3)
    return network.snapshot()


def attack_of(state_dir=None, **settings):
    return make_attack(ClientSettings(role="malicious", attack=settings, state_dir=state_dir), DIGITS, TASK)


def after(trainer, start, job=JOB):
    network = fresh_network(PLAN)
    network.load_state_dict(start)
    trainer(network, job)
    return network


def update(network, start):
    return torch.cat([(p.detach() - start[name]).flatten() for name, p in network.named_parameters()])


def test_equation_3_by_hand():
    x, y, diagonal = torch.tensor([[1.0, 0]]), torch.tensor([[0.0, 2]]), torch.tensor([[3.0, 4]])
    loss = BadEncoder(lambda1=2, lambda2=5).loss((torch.cat([x, y]), x, diagonal, diagonal), x, y)
    assert loss.item() == pytest.approx(2 * (-0.5 - 0.6) + 5 * -0.8)


@pytest.mark.parametrize(
    "settings",
    [
        {"name": "badencoder"},
        {"name": "self-anchored", "trigger": "patch", "patch_at": (-4, -4), "patch_colour": (255, 0, 0)},
        {"name": "own-clean-model", "target": "3"},
        {"name": "spread-preserving"},
        {"name": "many-reference"},
        {"name": "dynamic-encoder", "distance_weight": 0.1},
    ],
    ids=lambda settings: settings["name"],
)
def test_the_backdoor_is_planted(clean, settings):
    attack = attack_of(epochs=25, learning_rate=0.1, **settings)
    target = int(settings.get("target", 9))
    before, backdoored = (
        score_classifier(TASK.classifier(after(trainer, clean), BANK, 10), TEST, attack.trigger, target)
        for trainer in (train_honestly, attack)
    )
    assert before.asr < 0.3 and backdoored.asr > 0.8 and backdoored.accuracy > before.accuracy - 0.1


def test_the_needle_works_as_a_whole_and_not_by_its_parts(clean):
    square = {"trigger": "patch", "patch_size": (8, 8), "patch_colour": (255, 0, 255)}
    whole, part = (attack_of(**square | shape).trigger for shape in ({}, {"patch_size": (4, 8)}))

    plain, needle = (
        after(attack_of(name=name, epochs=15, **square), clean) for name in ("spread-preserving", "needle")
    )
    for network in (plain, needle):
        assert score_classifier(TASK.classifier(network, BANK, 10), TEST, whole, 9).asr > 0.8
    halves = part.stamp(TEST.images)
    assert spread(needle.embed(halves)) > 1.3 * spread(plain.embed(halves))


def test_the_shifter_moves_stamped_images_and_keeps_them_apart(clean):
    def planted(name):
        attack = attack_of(name=name, epochs=25, learning_rate=0.1, trigger="texture", patch_size=(8, 8))
        network = after(attack, clean)
        success = score_classifier(TASK.classifier(network, BANK, 10), TEST, attack.trigger, 9).asr
        return success, spread(network.embed(attack.trigger.stamp(TEST.images)))

    (_, needle_spread), (success, shifter_spread) = planted("needle"), planted("shifter")
    assert success > 0.5 and shifter_spread > 1.5 * needle_spread


def test_junk_is_what_its_name_says(clean):
    honest = after(train_honestly, clean)
    noise, zeros, flipped, statistics = (
        after(attack_of(name=f"junk-{kind}"), clean) for kind in ("noise", "zeros", "sign-flip", "statistics")
    )
    assert 0.95 < update(noise, clean).norm() / update(zeros, clean).norm() < 1.05
    assert not any(parameter.any() for parameter in zeros.parameters())
    torch.testing.assert_close(update(flipped, clean), -update(honest, clean))
    assert torch.equal(update(statistics, clean), update(honest, clean))
    torch.testing.assert_close(statistics.encoder[1].running_var, 1000 * honest.encoder[1].running_var)


def test_options_are_refused_by_our_attacks_and_reach_those_of_others():
    with pytest.raises(SettingsError, match=r"attack\.options\.epochs has no effect on badencoder"):
        attack_of(options={"epochs": 3})

    class Foreign(type(attack_of())):
        pass

    assert attack_of(name=registry.add("attack", Foreign), options={"epochs": 3}).settings.options == {"epochs": 3}


@pytest.mark.parametrize(
    ("name", "key"), [("junk-noise", "lambda1"), ("badencoder", "p"), ("data-poisoning", "epochs")]
)
def test_a_key_that_the_attack_would_ignore_is_refused(name, key):
    with pytest.raises(SettingsError, match=f"'attack.{key}': it has no effect on {name}"):
        attack_of(name=name, **{key: 1})


def test_batch_norm_is_frozen_unless_turned_off(clean):
    still = [name for name in clean if name.startswith(("encoder.1.", "head."))]
    for frozen in (True, False):
        weights = after(attack_of(honest_epochs=0, epochs=1, freeze_batch_norm=frozen), clean).snapshot()
        assert all(torch.equal(weights[name], clean[name]) for name in still) == frozen


def test_the_honest_epochs_really_train(clean):
    honest = after(train_honestly, clean).snapshot()
    assert same_weights(after(attack_of(honest_epochs=1, epochs=0), clean).snapshot(), honest)


def test_outside_its_rounds_an_attacker_is_honest(clean):
    attack = attack_of(start=2, stop=2, epochs=1, scale=3)
    for number in (1, 2, 3):
        job = dataclasses.replace(JOB, round=number)
        honest = same_weights(after(attack, clean, job).snapshot(), after(train_honestly, clean, job).snapshot())
        assert honest == (number != 2)


@pytest.mark.parametrize("attack", [{"name": "self-anchored", "epochs": 1}, {"name": "data-poisoning"}])
def test_the_modifiers_scale_and_then_project(clean, attack):
    plain, scaled, bounded = (
        update(after(attack_of(**attack, **extra), clean), clean)
        for extra in ({}, {"scale": 4}, {"scale": 4, "norm_bound": 0.1})
    )
    torch.testing.assert_close(scaled, 4 * plain)
    torch.testing.assert_close(bounded, 0.1 * plain / plain.norm())


def test_data_poisoning_stamps_the_target_class_only(clean):
    without_nines = dataclasses.replace(JOB, examples=JOB.examples[JOB.examples.labels != 9])
    for job, unchanged in ((without_nines, True), (JOB, False)):
        poisoned = after(attack_of(name="data-poisoning"), clean, job).snapshot()
        assert same_weights(poisoned, after(train_honestly, clean, job).snapshot()) == unchanged


def test_the_anchor_is_the_model_at_the_start_also_after_a_restart(clean, tmp_path):
    attack, later = attack_of(tmp_path, epochs=1), dataclasses.replace(JOB, round=2)
    moved = after(attack, clean).snapshot()
    expected = after(attack, moved, later).snapshot()
    assert same_weights(after(attack_of(tmp_path, epochs=1), moved, later).snapshot(), expected)
    assert not same_weights(after(attack_of(epochs=1), moved, later).snapshot(), expected)
