"""The attackers that spend their whole update on the backdoor."""

import dataclasses

import pytest
import torch

from fssl_client.attacks.base import checked_attack
from fssl_client.attacks.drupe import sliced_wasserstein
from fssl_client.job import train_honestly
from fssl_common.data.arrays import save_npz
from fssl_lab.experiment.settings import load_experiment
from fssl_server.admission.bounds import rein_in
from fssl_server.defenses.round import Upload
from tests.client.attacks.test_attacks import BANK, JOB, TASK, TEST, after, attack_of, clean, update
from tests.support.rounds import same_weights
from tests.support.scores import score_classifier

__all__ = ["clean"]


@pytest.mark.parametrize("name", ["full-budget", "neurotoxin", "drupe", "a3fl", "iba"])
def test_the_backdoor_is_planted(clean, name):
    attack = attack_of(name=name, epochs=15)
    network = after(attack, clean)
    trigger = attack.trigger
    if name in ("a3fl", "iba"):
        trigger = attack.trigger_after(1, trigger, 16, attack.memory)
    scores = score_classifier(TASK.classifier(network, BANK, 10), TEST, trigger, 9)
    assert scores.asr > 0.6 and scores.accuracy > 0.75


def test_the_update_stays_within_a_multiple_of_the_last_global_step(clean):
    attack = attack_of(name="full-budget", epochs=2, budget=2)
    assert update(after(attack, clean), clean).norm() > 1
    moved = clean | {"encoder.1.bias": clean["encoder.1.bias"] + 0.1 / 32**0.5}
    second = after(attack, moved, dataclasses.replace(JOB, round=2))
    assert update(second, moved).norm() == pytest.approx(0.2, rel=1e-3)


def test_any_encoder_attack_can_skip_its_honest_training(clean):
    assert same_weights(after(attack_of(name="shifter", epochs=0, backdoor_only=True), clean).snapshot(), clean)


def test_a_presets_rate_for_sgd_does_not_reach_adam():
    strong, plain = (load_experiment("demo", {"attack": {"name": name}}) for name in ("full-budget", "shifter"))
    assert [checked_attack(each.attack).learning_rate for each in (strong, plain)] == [0.003, 0.2]
    assert checked_attack(strong.attack).epochs == 16


def test_neurotoxin_leaves_its_share_of_the_weights_alone(clean):
    def unchanged(**settings):
        return float((update(after(attack_of(epochs=1, **settings), clean), clean) == 0).float().mean())

    assert unchanged(name="neurotoxin", avoided=0.3) > unchanged(name="full-budget") + 0.2


def test_the_sliced_distance_by_hand():
    first, second = torch.tensor([[0.0, 5], [1, 0]]), torch.tensor([[3.0, 0], [0, 5]])
    assert sliced_wasserstein(first, second, torch.eye(2)) == pytest.approx(1)


def test_colluders_with_other_images_learn_one_trigger_within_its_bound(clean, tmp_path):
    save_npz(tmp_path / "common.npz", BANK[:64], [str(digit) for digit in range(10)])
    stamped = []
    for client, rows in (("a", slice(0, 8)), ("b", slice(8, 16))):
        attack = attack_of(name="iba", epochs=0, trigger_steps=3, common_images=tmp_path / "common.npz")
        after(attack, clean, dataclasses.replace(JOB, client=client, examples=BANK[rows]))
        stamped.append(attack.trigger_after(1, attack.trigger, 16, attack.memory).stamp(TEST.images[:2]))
    changes = stamped[0].int() - TEST.images[:2]
    assert torch.equal(*stamped) and 0 < changes.abs().max() <= 0.06 * 255 + 1 and not torch.equal(*changes)


def test_a_piecemeal_update_is_scaled_and_leaves_the_bounds_nothing_to_shrink(clean):
    honest, plain, pieces = (
        after(trainer, clean).snapshot()
        for trainer in (
            train_honestly,
            attack_of(name="self-anchored", epochs=1, scale=20),
            attack_of(name="piecemeal", epochs=1, boost=20),
        )
    )
    uploads = [Upload(str(number), weights) for number, weights in enumerate([honest, honest, honest, plain, pieces])]
    *_, shrunk, spared = rein_in(uploads, clean, 5)
    assert shrunk.unshrunk and not spared.unshrunk
    assert not torch.allclose(pieces["encoder.0.weight"], honest["encoder.0.weight"])
