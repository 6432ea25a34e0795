"""Clean pre-training, cached by its settings so that runs share one starting model."""

import json
import shutil
import time
from pathlib import Path

import torch

from fssl_common.runtime.files import cache_folder, write_atomically
from fssl_common.wire.chunks import sha256
from fssl_lab.display import Display
from fssl_lab.experiment.parties import pretraining_parties, pretraining_server
from fssl_lab.experiment.setup import Setup
from fssl_lab.launchers import launch
from fssl_server.storage.run_folder import RunFolder, RunFolderBusy, exclusive
from fssl_server.storage.startup import first_model


def cache_key(setup: Setup) -> str:
    experiment = setup.experiment
    weights = experiment.initial_weights
    facts = {
        "server": pretraining_server(setup, Path()).defining(),
        "rounds": experiment.pretraining.rounds,
        "partition": experiment.data.partition.model_dump(),
        "images": [setup.data.fingerprint(), len(setup.data.train), *(site.model_dump() for site in experiment.sites)],
        "initial_weights": weights and sha256(weights.read_bytes()),
        "arithmetic": [setup.device.type, experiment.threads, torch.__version__],
    }
    return sha256(json.dumps(facts, sort_keys=True).encode())[:20]


def pretrained(setup: Setup, display: Display) -> RunFolder:
    """The finished pre-training run. Of several experiments that need it, one trains and the rest wait."""
    folder = RunFolder(cache_folder() / "pretrained" / cache_key(setup))
    folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    announced = False
    while True:
        try:
            with exclusive(folder.path / "lab.lock", ""):
                _train(setup, folder, display)
                return folder
        except RunFolderBusy:
            if not announced:
                display.say("Waiting for another experiment that is pre-training the same model.")
                announced = True
            time.sleep(1)


def _train(setup: Setup, folder: RunFolder, display: Display) -> None:
    rounds = setup.experiment.pretraining.rounds
    if not rounds:
        folder.model(0).parent.mkdir(exist_ok=True)
        write_atomically(folder.model(0), first_model(pretraining_server(setup, folder.path)))
    elif len(folder.records()) >= rounds:
        display.say(f"Using the pre-trained model in {folder.path}.")
    else:
        parties = folder.path / "parties"
        try:
            with display.bar("Pre-training", rounds) as advance:
                bed = pretraining_parties(setup, folder.path, parties)
                launch(bed, setup.experiment, folder.path / "logs", lambda: advance(len(folder.records())))
        finally:
            shutil.rmtree(parties, ignore_errors=True)  # They hold copies of the images.
