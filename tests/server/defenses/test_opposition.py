"""Clients whose updates keep pointing against the others'."""

import pytest
import safetensors.torch
import torch

from fssl_common.models.weights import serialize
from fssl_common.tasks import task_of
from fssl_server.defenses.base import make_defense
from fssl_server.defenses.round import Upload
from fssl_server.defenses.stages.opposition import Opposition
from fssl_server.settings import DefenseChoice
from tests.support.rounds import (
    PLAN,
    SUPERVISED_PLAN,
    aggregator_of,
    fresh_network,
    images,
    perturbed,
    same_weights,
)

CLIENTS = [f"c{index}" for index in range(7)]


def updates(seed, shared=0.2, count=7):
    """Mostly noise, as real ones are: their cosines are near the square of `shared`."""
    noise = torch.randn(count + 1, 20_000, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return noise[1:] + shared * noise[0]


def rejected(opposition, rows):
    objections = opposition.count(CLIENTS[: len(rows)], rows @ rows.T)
    return [client for client, objection in zip(CLIENTS, objections, strict=False) if objection]


def flipped(rows, count):
    return torch.cat([-rows[:count], rows[count:]])


@pytest.mark.parametrize(("count", "vandals"), [(3, 1), (7, 2), (7, 3)])
def test_a_reversing_minority_is_rejected_within_ten_rounds_and_returns_once_it_stops(count, vandals):
    opposition = Opposition()
    rounds = [rejected(opposition, flipped(updates(seed, count=count), vandals)) for seed in range(12)]
    assert rounds[0] == [] and rounds[9:] == [CLIENTS[:vandals]] * 3
    assert rejected(opposition, updates(12, count=count)) == []


def test_chance_rejects_hardly_anybody_where_the_updates_share_nothing():
    opposition = Opposition()
    assert sum(len(rejected(opposition, updates(seed, shared=0))) for seed in range(60)) < 0.02 * 60 * 7


def test_a_minority_cannot_frame_a_client():
    opposition = Opposition()
    for seed in range(10):
        rows = updates(seed)
        rows[:3] = rows[4:].sum(0) - 3 * rows[3]
        assert "c3" not in rejected(opposition, rows)


def test_clients_that_left_are_forgotten():
    opposition, gram = Opposition(), torch.eye(3, dtype=torch.float64) + 1
    opposition.count(["a", "b", "gone"], gram)
    for _ in range(500):
        opposition.count(["a", "b", "c"], gram)
    assert not any("gone" in key for key in opposition.state())


def scan(aggregator, plan, number):
    base = fresh_network(plan).snapshot()
    uploads = [Upload(client, perturbed(base, number, -0.002 if client == "c0" else 0.002)) for client in CLIENTS[:3]]
    return aggregator.aggregate(number, base, uploads)


def aggregator(name, plan=PLAN, **settings):
    return aggregator_of(make_defense(DefenseChoice(name=name, **settings)), task_of(plan), images())


@pytest.mark.parametrize(
    ("name", "settings", "plan", "accepted"),
    [
        ("triggerscan", {"steps": 3}, PLAN, False),
        ("triggerscan", {"steps": 3}, SUPERVISED_PLAN, True),
        ("fedavg", {}, PLAN, True),
        ("fedavg", {"opposition": True}, PLAN, False),
        ("median", {"opposition": True}, PLAN, False),
    ],
)
def test_any_rule_can_heed_it_in_self_supervised_training(name, settings, plan, accepted):
    defended = aggregator(name, plan, **settings)
    *_, last = (scan(defended, plan, number) for number in range(1, 5))
    assert [verdict.accepted for verdict in last.verdicts] == [accepted, True, True]
    assert ("oppose" in last.verdicts[0].reason) != accepted and not last.evidence
    base = fresh_network(plan).snapshot()
    honest = perturbed(base, 4, 0.002)["encoder.0.weight"]
    assert torch.allclose(last.weights["encoder.0.weight"], honest, atol=1e-6) != accepted


def test_the_tallies_survive_a_resume():
    unbroken, resumed = (aggregator("fedavg", opposition=True) for _ in range(2))
    for number in range(1, 4):
        scan(unbroken, PLAN, number)
    resumed.restore(safetensors.torch.load(serialize(unbroken.state())))
    first, second = (scan(defended, PLAN, 4) for defended in (unbroken, resumed))
    assert first.verdicts == second.verdicts and same_weights(first.weights, second.weights)
    assert not second.verdicts[0].accepted
