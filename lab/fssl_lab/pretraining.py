"""Clean pre-training, cached by its settings so that runs share one starting model."""

import json
import shutil
import time
from pathlib import Path

import torch

from fssl_common.files import cache_folder, write_atomically
from fssl_common.wire.chunks import sha256
from fssl_lab.beds import pretraining_bed, pretraining_server
from fssl_lab.display import Display
from fssl_lab.launchers import launch
from fssl_lab.stage import Stage
from fssl_server.startup import first_model
from fssl_server.store import RunFolder, RunFolderBusy, exclusive


def cache_key(stage: Stage) -> str:
    experiment = stage.experiment
    weights = experiment.initial_weights
    facts = {
        "server": pretraining_server(stage, Path()).defining(),
        "rounds": experiment.pretraining.rounds,
        "partition": experiment.data.partition.model_dump(),
        "images": [stage.data.fingerprint(), len(stage.data.train), *(site.model_dump() for site in experiment.sites)],
        "initial_weights": weights and sha256(weights.read_bytes()),
        "arithmetic": [stage.device.type, experiment.threads, torch.__version__],
    }
    return sha256(json.dumps(facts, sort_keys=True).encode())[:20]


def pretrained(stage: Stage, display: Display) -> RunFolder:
    """The finished pre-training run. Of several experiments that need it, one trains and the rest wait."""
    folder = RunFolder(cache_folder() / "pretrained" / cache_key(stage))
    folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    announced = False
    while True:
        try:
            with exclusive(folder.path / "lab.lock", ""):
                _train(stage, folder, display)
                return folder
        except RunFolderBusy:
            if not announced:
                display.say("Waiting for another experiment that is pre-training the same model.")
                announced = True
            time.sleep(1)


def _train(stage: Stage, folder: RunFolder, display: Display) -> None:
    rounds = stage.experiment.pretraining.rounds
    if not rounds:
        folder.model(0).parent.mkdir(exist_ok=True)
        write_atomically(folder.model(0), first_model(pretraining_server(stage, folder.path)))
    elif len(folder.records()) >= rounds:
        display.say(f"Using the pre-trained model in {folder.path}.")
    else:
        parties = folder.path / "parties"
        try:
            with display.bar("Pre-training", rounds) as advance:
                bed = pretraining_bed(stage, folder.path, parties)
                launch(bed, stage.experiment, folder.path / "logs", lambda: advance(len(folder.records())))
        finally:
            shutil.rmtree(parties, ignore_errors=True)  # They hold copies of the images.
