"""Plug-ins that tests hand to real processes, as FILE.py:Name. Files named by $TEST_SWITCHES steer them."""

import copy
import os
import time
from pathlib import Path

import torch
from torch import nn

from fssl_common.tasks.simclr import SimCLR
from fssl_server.defenses import Defense, judge


def named(plugin):
    return f"{__file__}:{plugin}"


def is_on(switch):
    return Path(os.environ.get("TEST_SWITCHES", "/nowhere"), switch).exists()


class Mean(Defense):
    """Averages. It can also run out of memory, reject everybody, or take for ever without a pause."""

    def aggregate(self, round):
        if is_on("no-memory"):
            torch.empty(1 << 50)
        while is_on("busy"):
            time.sleep(0.01)
        trust = torch.full((len(round),), not is_on("reject-all"))
        return judge(round, round.shares(trust), round.norms, ["fine"] * len(round))


class Touchy(nn.Conv2d):
    def forward(self, images):
        if is_on("broken-encoder") or self.bias[0] > 5:
            raise IndexError("out of sorts")
        return super().forward(images).mean((2, 3))


def touchy():
    return Touchy(3, 8, 3)


def tied_and_partly_frozen():
    """It also calls `view`, which fails on activations in the channels-last layout."""

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.norm = nn.Conv2d(3, 4, 5, 4).requires_grad_(False), nn.BatchNorm2d(4)
            self.first, self.second = nn.Linear(36, 36), nn.Linear(36, 36)
            self.second.weight = self.first.weight

        def forward(self, images):
            return self.second(self.first(self.norm(self.stem(images)).view(len(images), -1)).tanh())

    return Encoder()


class Momentum(SimCLR):
    """SimCLR, with a pull towards a slowly following copy of the encoder. That copy and the last layer stay local."""

    momentum: float = 0.9

    def make_local(self, network):
        local = nn.ModuleDict({"encoder": copy.deepcopy(network.encoder).requires_grad_(False)})
        local.register_buffer("steps", torch.zeros(()))
        return local

    def loss(self, network, batch, generator):
        pixels = batch.images / 255
        pull = (network.encoder(pixels) - network.local.encoder(pixels)).square().mean()
        return super().loss(network, batch, generator) + pull

    def after_step(self, network):
        network.local.steps += 1
        for follower, leader in zip(network.local.encoder.parameters(), network.encoder.parameters(), strict=True):
            follower.lerp_(leader, 1 - self.momentum)

    def sharing(self, name):
        return "local" if name.startswith("head.3.") else "shared"
