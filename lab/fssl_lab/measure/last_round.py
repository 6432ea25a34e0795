"""A closer look at one round's uploads, saved so that a report needs neither the uploads nor the data."""

from itertools import cycle
from pathlib import Path

import torch
from pydantic import BaseModel
from torch import Tensor

from fssl_common.errors import DataError, RunFolderError
from fssl_common.models.weights import read_description, read_weights, serialize
from fssl_common.runtime.files import write_atomically
from fssl_lab.experiment.setup import Setup
from fssl_lab.measure.monitor import ModelScores, measure
from fssl_server.storage.run_folder import RunFolder

LAST_ROUND_FILE = "closeup.safetensors"
SAMPLE_IMAGES = 6


class Findings(BaseModel):
    round: int
    before: ModelScores
    """Of the global model that the round started from."""
    uploads: dict[str, ModelScores]
    """Of each client's own model."""


def measure_last_round(setup: Setup, folder: RunFolder, number: int) -> None:
    triggers = [setup.trigger(goal, folder.path, number) for goal in setup.goals.starts]
    recording = folder.recording(number)
    samples = setup.monitored[1].images[: max(SAMPLE_IMAGES, len(triggers))]
    uploads = sorted((recording / "uploads").glob("*.safetensors"))
    scores, embeddings = [], []
    for model in (recording / "global.safetensors", *uploads):
        scores.append(measure(setup, model, folder.path, number))
        embeddings.append(setup.network.embed(samples))
    by_client = {path.stem: score for path, score in zip(uploads, scores[1:], strict=True)}
    findings = Findings(round=number, before=scores[0], uploads=by_client)
    tensors = {
        "samples": samples,
        "stamped": torch.stack([trigger.stamp(image) for image, trigger in zip(samples, cycle(triggers))]),
        "embeddings": torch.stack(embeddings),
    }
    write_atomically(folder.path / LAST_ROUND_FILE, serialize(tensors, findings.model_dump()))


def read_last_round(run_dir: Path) -> tuple[Findings, dict[str, Tensor]] | None:
    """`embeddings` is (models, samples, features): the global model, and then the uploads by id."""
    path = run_dir / LAST_ROUND_FILE
    try:
        return (Findings(**read_description(path)), read_weights(path)) if path.exists() else None
    except (DataError, ValueError) as error:
        raise RunFolderError(f"{path} is damaged. Remove it, and the report leaves out its pictures.") from error
