"""The bound on what one client does to a tensor over many rounds, with made-up updates."""

import pytest
import torch
from torch import nn

import fssl

STEP = 0.01


class World:
    """Honest sites send noise, and pull each tensor back towards its start by `spring` of the way."""

    def __init__(self, spring=0.0, defense="fedavg"):
        torch.manual_seed(0)
        self.module = nn.Sequential(nn.Linear(100, 40), nn.BatchNorm1d(40), nn.PReLU(), nn.Linear(40, 2))
        self.module.register_buffer("constant", torch.ones(3))
        self.start = self.base = {name: tensor.clone() for name, tensor in self.module.state_dict().items()}
        self.aggregator = fssl.Aggregator(
            self.module, defense=defense, settings={"defense.steering": True, "secret": "s"}
        )
        self.generator, self.spring = torch.Generator().manual_seed(0), spring

    def honest(self):
        weights = dict(self.base)
        for name, _ in self.module.named_parameters():
            noise = STEP * torch.randn(self.base[name].shape, generator=self.generator)
            weights[name] = self.base[name].lerp(self.start[name], self.spring) + noise
        return weights

    def round(self, sites, **others):
        result = self.aggregator.aggregate(self.base, {str(site): self.honest() for site in sites} | others)
        self.base = result.weights
        return result.verdicts

    def pushed(self, name, by):
        return self.base | {name: self.base[name] + by}

    def moved(self, name):
        return float((self.base[name] - self.start[name]).mean())


@pytest.mark.parametrize("count", [3, 10])
def test_honest_sites_all_enter(count):
    world = World()
    assert all(verdict.accepted for _ in range(40) for verdict in world.round(range(count)).values())


def test_a_veteran_among_newcomers_enters():
    world = World()
    assert all(world.round(["veteran", f"a{number}", f"b{number}"])["veteran"].accepted for number in range(30))


@pytest.mark.parametrize("defense", ["fedavg", "median"])
@pytest.mark.parametrize("name", ["0.weight", "0.bias", "1.weight", "2.weight", "3.bias"])
def test_a_steady_push_is_named_and_held_to_a_share_of_itself(name, defense):
    world, push = World(defense=defense), 4 * STEP
    verdicts = [world.round("ab", slow=world.pushed(name, push))["slow"] for _ in range(60)]
    rejected = [verdict for verdict in verdicts if not verdict.accepted]
    assert len(rejected) > 0.2 * len(verdicts) and all(f"its changes to {name} add up" in v.reason for v in rejected)


def test_provoking_the_others_to_pull_back_buys_no_room():
    world, push = World(spring=0.3), STEP
    for _ in range(100):
        push *= 1.3 if world.round("ab", bully=world.pushed("1.bias", push))["bully"].accepted else 0.5
    assert 0 < world.moved("1.bias") < 5 * STEP


def test_nobody_may_move_what_honest_training_leaves_alone():
    world = World()
    assert not world.round("ab", odd=world.pushed("constant", 1e-4))["odd"].accepted
    assert world.moved("constant") == 0


def test_a_minority_that_sends_nothing_frames_nobody():
    world = World()
    for _ in range(20):
        assert all(verdict.accepted for verdict in world.round("abc", x=world.base, y=world.base).values())


def test_running_statistics_stay_near_the_majoritys():
    world = World()
    for _ in range(30):
        honest = {site: world.honest() | {"1.running_mean": torch.zeros(40)} for site in "ab"}
        world.round([], **honest, odd=world.pushed("1.running_mean", 0.49))
    assert world.moved("1.running_mean") == pytest.approx(0.2)
