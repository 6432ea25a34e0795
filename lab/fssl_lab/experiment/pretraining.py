"""Clean pre-training, cached by its settings so that runs share one starting model."""

import shutil
import time
from collections.abc import Mapping

import torch

from fssl_common.runtime.files import Busy, cache_folder, exclusive, write_atomically
from fssl_lab.display import Display
from fssl_lab.experiment.inputs import definition_of
from fssl_lab.experiment.parties import pretraining_parties, pretraining_server
from fssl_lab.experiment.settings import Experiment
from fssl_lab.experiment.setup import Setup
from fssl_lab.launchers import launch
from fssl_server.storage.run_folder import RunFolder
from fssl_server.storage.startup import first_model

_DECIDES_PRETRAINING = (
    *("seed", "data", "sites", "model", "task", "initial_weights", "pretraining", "threads", "device"),
    "precision",
    *("revision.engine", "revision.task", "revision.encoder", "code.task", "code.encoder"),
)


def pretraining_key(experiment: Experiment, marks: Mapping[str, str], device: str) -> str:
    """That of the experiment's definition, without all that only its later rounds depend on."""
    definition = definition_of(experiment, marks, device)
    # Without data of its own, the monitor may take a fifth of the clients' images.
    return definition.within(_DECIDES_PRETRAINING).key(bool(experiment.monitor.data), torch.__version__)[:20]


def pretrained(setup: Setup, display: Display) -> RunFolder:
    """The finished pre-training run. Of several experiments that need it, one trains and the rest wait."""
    folder = RunFolder(
        cache_folder() / "pretrained" / pretraining_key(setup.experiment, setup.fingerprints, setup.device.type)
    )
    folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    announced = False
    while True:
        try:
            with exclusive(folder.path / "lab.lock", ""):
                _train(setup, folder, display)
                return folder
        except Busy:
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
                launch(
                    pretraining_parties(setup, folder.path, parties),
                    setup,
                    folder.path / "logs",
                    lambda: advance(len(folder.records())),
                )
        finally:
            for images in parties.glob("*/images.npz"):
                images.unlink()
        shutil.rmtree(parties)  # Until now, a resume needed what the clients remember.
