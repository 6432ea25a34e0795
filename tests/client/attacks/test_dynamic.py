"""The symbiosis network, episodes, and the meta update, on the digits."""

import dataclasses

import pytest
import torch

from fssl_client.attacks.base import make_attack
from fssl_client.attacks.settings import AttackSettings
from fssl_client.attacks.symbiosis import OWN_MODEL, Symbiosis
from fssl_client.job import Job
from fssl_client.settings import ClientSettings
from fssl_client.triggers.named import whole_trigger
from fssl_client.triggers.settings import TriggerSettings
from fssl_common.data.sources import open_data
from fssl_common.errors import SettingsError
from fssl_common.runtime import devices
from fssl_common.settings.plan import ModelSettings, Plan, TaskChoice, Training
from fssl_common.tasks import task_of
from fssl_server.defenses.round import Upload
from fssl_server.defenses.rules.fedavg import FedAvg
from fssl_server.settings import Bounds
from tests.support.rounds import CPU, aggregator_of, fresh_network, perturbed, same_weights
from tests.support.scores import score_classifier

PLAN = Plan(
    model=ModelSettings(encoder="lenet"),
    task=TaskChoice(name="supervised", classes=10),
    training=Training(learning_rate=0.01),
)
TASK, DIGITS = task_of(PLAN), open_data("digits")
BANK, TEST = DIGITS.for_evaluation(32, 1000, None)
JOB = Job(1, "mallory", TASK, BANK[:200])
# With the default's 24 poisoned images, success varies by tens of points between processors.
THOROUGH = {"epochs": 15, "poison_share": 0.5}


@pytest.fixture(scope="module")
def clean():
    network = fresh_network(PLAN)
    TASK.train(network, BANK, devices.generator(CPU, 0))
    return network.snapshot()


def attack_of(state_dir=None, **settings):
    attack = {"name": "dynamic", "trigger": "text:KDD", "learning_rate": 0.005, "epochs": 1} | settings
    return make_attack(ClientSettings(role="malicious", attack=attack, state_dir=state_dir), DIGITS, TASK)


def loaded(weights):
    network = fresh_network(PLAN)
    network.load_state_dict(weights)
    return network


def after(attack, start, number=1):
    network = loaded(start)
    attack(network, dataclasses.replace(JOB, round=number))
    return network.snapshot()


def success(weights, text, target):
    trigger = whole_trigger(TriggerSettings(trigger=f"text:{text}"), 32)
    return score_classifier(TASK.classifier(loaded(weights), BANK, 1), TEST, trigger, target).asr


@pytest.mark.parametrize("p", [0, 0.25, 1])
def test_equation_6(clean, p):
    attack, own, network = attack_of(p=p), perturbed(clean, 0), loaded(clean)
    attack.memory.keep_for(0, OWN_MODEL, own)
    symbiosis = Symbiosis(attack, network, JOB, hits=None)
    class_loss = TASK.loss(network, JOB.examples, None)
    distance = sum((own[name] - clean[name]).square().sum() for name in clean)
    loss, bias = symbiosis.loss(class_loss), network.head.bias
    assert loss.item() == pytest.approx((1 - p) * class_loss.item() + p * distance.item(), rel=1e-5)
    (of_class,) = torch.autograd.grad(class_loss, bias, retain_graph=True)
    expected = (1 - p) * of_class + p * 2 * (own["head.bias"] - clean["head.bias"])
    torch.testing.assert_close(torch.autograd.grad(loss, bias)[0], expected)


def test_at_p_1_the_global_model_is_left_alone_and_at_p_0_the_backdoor_is_planted(clean):
    torch.testing.assert_close(after(attack_of(p=1, epochs=3), clean), clean, atol=1e-5, rtol=0)
    assert success(clean, "KDD", 9) < 0.3 < 0.8 < success(after(attack_of(p=0, **THOROUGH), clean), "KDD", 9)


def test_p_is_the_global_models_success_on_the_poisoned_share(clean, caplog):
    assert list(map(len, attack_of().split(JOB.examples, JOB.generator("any")))) == [176, 24]
    caplog.set_level("INFO", "fssl_client.attacks.symbiosis")
    after(attack_of(), after(attack_of(epochs=15), clean))
    before, backdoored = (record.args[1] for record in caplog.records if "p is" in record.msg)
    assert 0 < before < 0.3 and 0.85 < backdoored < 1


def test_lambda_m_replaces_the_global_model_where_the_other_updates_are_zero(clean):
    settings = {"weighting": "equal", "bounds": Bounds(max_change=None, max_lead=None)}
    uploads = [Upload(f"idle-{number}", clean, 1000) for number in range(9)]
    uploads.append(Upload("mallory", after(attack_of(scale=10), clean)))
    model = aggregator_of(FedAvg(), TASK, BANK.images[:2], **settings).aggregate(1, clean, uploads).weights
    own = after(attack_of(), clean)
    torch.testing.assert_close(model, own)
    assert not torch.allclose(own["head.weight"], clean["head.weight"], atol=1e-3)


def test_the_own_model_survives_a_restart_and_a_round_that_is_run_again(clean, tmp_path):
    attack = attack_of(tmp_path, scale=3)
    expected = [after(attack, clean, number) for number in (1, 4, 5)][-1]
    assert len(list(tmp_path.iterdir())) == 2
    assert same_weights(after(attack_of(tmp_path, scale=3), clean, 5), expected)
    assert not same_weights(after(attack_of(scale=3), clean, 5), expected)


def test_an_episode_changes_trigger_and_target_and_keeps_the_own_model(clean):
    episodes = [{"start": 2, "trigger": "text:ACM", "target": "3"}]
    attack = attack_of(episodes=episodes, **THOROUGH)
    first, second = after(attack, clean, 1), after(attack, clean, 2)
    assert success(first, "ACM", 3) < 0.3 and min(success(first, "KDD", 9), success(second, "ACM", 3)) > 0.6
    assert not same_weights(second, after(attack_of(episodes=episodes, **THOROUGH), clean, 2))


def test_episodes_in_any_order_inherit_the_target_and_keep_to_the_attacks_rounds():
    episodes = [
        {"start": 9, "trigger": "single"},
        {"start": 5, "trigger": "noise"},
        {"start": 1, "trigger": "patch", "target": "cat"},
    ]
    parts = AttackSettings(start=3, stop=8, episodes=episodes).by_episode()
    assert [(part.start, part.trigger, part.target) for part in parts] == [(3, "patch", "cat"), (5, "noise", "cat")]


def test_a_text_is_drawn_alike_everywhere():
    trigger = whole_trigger(TriggerSettings(trigger="text:KDD", patch_at=(-6, 1), patch_colour=(255, 0, 0)), 32)
    rows = ["".join(".#"[int(value)] for value in row[1:18]) for row in 1 - trigger.keep[0, -6:]]
    assert rows[:3] == ["##.#######.#####.", "##.#..##.##.##.##", "###...##.##.##.##"]
    assert trigger.keep[0, :-6].all() and trigger.pattern[1:].sum() == 0


@pytest.mark.parametrize(("text", "complaint"), [("", "1 to 200"), ("猫", "ASCII"), ("TOO LONG", "does not fit")])
def test_a_text_that_cannot_be_drawn(text, complaint):
    with pytest.raises(SettingsError, match=complaint):
        whole_trigger(TriggerSettings(trigger=f"text:{text}"), 32)


def test_under_simclr_it_points_to_the_encoder_attack():
    with pytest.raises(SettingsError, match=r"dynamic-encoder.*needs a label layer"):
        make_attack(ClientSettings(role="malicious", attack="dynamic"), DIGITS, task_of(Plan()))
