"""The settings and files of an experiment's server and clients.

Each party gets a folder with only what it may know. The server's holds no role, trigger or target.
"""

import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from fssl_client.attacks.learner import TriggerLearner
from fssl_client.attacks.references import read_reference, typical_images
from fssl_client.attacks.settings import AttackSettings, Episode
from fssl_client.settings import ClientSettings
from fssl_client.triggers.named import is_file_name
from fssl_client.triggers.patterns import BLOCKS
from fssl_common import registry
from fssl_common.data.arrays import save_npz
from fssl_common.data.images import Examples
from fssl_common.models.files import load_into
from fssl_common.runtime.seeds import derive_seed
from fssl_lab.experiment.setup import Setup
from fssl_server.settings import Aggregation, DefenseChoice, Inspection, ServerSettings

SERVER = "server"


@dataclass(frozen=True)
class Parties:
    server: ServerSettings
    clients: list[ClientSettings]
    folder: Path
    """Holds a folder for each party."""


def pretraining_server(setup: Setup, run_dir: Path) -> ServerSettings:
    experiment = setup.experiment
    pretraining = experiment.pretraining
    return _server(
        setup,
        run_dir,
        "pre-training",
        rounds=max(1, pretraining.rounds),
        clients_per_round=pretraining.clients_per_round,
        training=pretraining.training,
        defense=DefenseChoice(name="fedavg"),
        inspection=Inspection(data="noise", images=2),
        initial_weights=experiment.initial_weights,
        keep_models=1,
    )


def attack_server(setup: Setup, run_dir: Path, folder: Path) -> ServerSettings:
    experiment = setup.experiment
    noise = experiment.inspection.data == "noise"
    own_images = "noise" if noise else str(folder / SERVER / "inspection.npz")
    return _server(
        setup,
        run_dir,
        "attack",
        **{key: getattr(experiment, key) for key in Aggregation.model_fields if key != "inspection"},
        inspection=Inspection(data=own_images, images=experiment.inspection.images),
        rounds=experiment.rounds,
        clients_per_round=experiment.clients_per_round,
        always_select=setup.attackers if experiment.attack.always_selected else (),
        initial_weights=folder / SERVER / "start.safetensors",
        tensorboard=experiment.tensorboard,
        keep_models=None,  # The monitor removes them, once it has measured them.
        record_uploads=True,  # Likewise, unless the experiment keeps them.
    )


def pretraining_parties(setup: Setup, run_dir: Path, folder: Path) -> Parties:
    clients = [_client(setup, folder, client, None) for client in setup.clients]
    return Parties(pretraining_server(setup, run_dir), clients, folder)


def attack_parties(setup: Setup, run_dir: Path, folder: Path, start: Path) -> Parties:
    """`start` is the pre-trained model."""
    experiment = setup.experiment
    (folder / SERVER).mkdir(parents=True, exist_ok=True)
    shutil.copyfile(start, folder / SERVER / "start.safetensors")
    if experiment.inspection.data != "noise":
        save_npz(folder / SERVER / "inspection.npz", setup.inspection_pool(), setup.task.class_names)
    attacks = _attacks(setup, folder, start)
    clients = [_client(setup, folder, c, experiment.images_per_client, attacks.get(c)) for c in setup.clients]
    return Parties(attack_server(setup, run_dir, folder), clients, folder)


def _server(setup: Setup, run_dir: Path, phase: str, **settings: Any) -> ServerSettings:
    experiment = setup.experiment
    shared = {
        **dict(setup.plan),
        "seed": derive_seed(experiment.seed, phase),
        "secret": str(derive_seed(experiment.seed, phase, "server")),
        "roster": setup.clients,
        "min_clients": len(setup.clients),
        "deadline": None,  # A busy machine must not change the result. The launcher notices a crash.
        "max_idle_rounds": None,  # An attack that stalls the training is a result.
        "stop_on_defense_error": True,
        "plugins": _plugin_files(setup),
        "run_dir": run_dir,
        "listen": "127.0.0.1:0",
        "device": experiment.device,
        "threads": experiment.threads,
    }
    return ServerSettings.model_validate(shared | settings)


def _client(
    setup: Setup, folder: Path, client: str, most: int | None, attack: AttackSettings | None = None
) -> ClientSettings:
    home = folder / client
    home.mkdir(parents=True, exist_ok=True)
    save_npz(home / "images.npz", setup.shard(client, most), setup.data.classes)
    return ClientSettings(
        id=client,
        data=str(home / "images.npz"),
        device=setup.experiment.device,
        threads=setup.experiment.threads,
        role="malicious" if attack else "benign",
        attack=attack or AttackSettings(),
        state_dir=home / "state",
        plugins=_plugin_files(setup),
    )


def _plugin_files(setup: Setup) -> tuple[str, ...]:
    """Those that every party needs, since the plan names them without their files."""
    return tuple(filter(registry.file_of, (setup.experiment.task.name, setup.experiment.model.encoder)))


def _attacks(setup: Setup, folder: Path, start: Path) -> dict[str, AttackSettings]:
    if not setup.attackers:
        return {}
    campaign, classes = setup.experiment.attack, setup.downstream.classes
    kind = registry.load("attack", campaign.name)
    count = kind.references
    common = cache(lambda: setup.shard(setup.attackers[0], setup.experiment.images_per_client))
    load_into(setup.network, start)
    typical = cache(lambda target: typical_images(setup.network, setup.monitored[0], target))

    def with_own_files(attack: AttackSettings, turn: int, home: Path) -> AttackSettings:
        target = setup.goals.of_attacker(turn, attack.start).target
        references = read_reference(attack.reference, setup.size, count)[0] if attack.reference else typical(target)
        images = references.roll(-turn * count if campaign.own_references else 0, 0)[:count]
        home.mkdir(parents=True, exist_ok=True)
        reference = home / f"reference-{attack.start}.npz"
        save_npz(reference, Examples(images, torch.full((len(images),), target)), classes)
        changes: dict[str, Any] = {"reference": reference, "target": None}  # The file names the class.
        if issubclass(kind, TriggerLearner) and not attack.common_images:
            changes["common_images"] = home / "common.npz"
            save_npz(home / "common.npz", common(), setup.data.classes)
        if campaign.trigger_part is None:
            changes["trigger_part"] = turn % len(BLOCKS) + 1
        if is_file_name(attack.trigger):
            copy = home / f"trigger-{attack.start}{Path(attack.trigger).suffix}"
            changes["trigger"] = str(shutil.copyfile(Path(attack.trigger).expanduser(), copy))
        return attack.model_copy(update=changes)

    attacks = {}
    for turn, client in enumerate(setup.attackers):
        first, *later = (with_own_files(a, turn, folder / client) for a in campaign.of_attacker(turn).by_episode())
        episodes = tuple(Episode(**attack.model_dump(include=set(Episode.model_fields))) for attack in later)
        attacks[client] = first.model_copy(update={"episodes": episodes})
    return attacks
