"""Model files that describe themselves."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from fssl_common.errors import DataError
from fssl_common.models.network import Network
from fssl_common.models.weights import Weights, layout_mismatch, read_description, read_weights, serialize
from fssl_common.runtime.files import write_atomically
from fssl_common.settings.base import validate
from fssl_common.settings.plan import ModelSettings, Plan

PREPROCESSING = "RGB; resize to image_size x image_size (bicubic, no crop); (pixel / 255 - mean) / std"
_CLASSIFIERS = ("fc.", "classifier.", "head.")


def describe_model(plan: Plan) -> dict[str, Any]:
    return {"preprocessing": PREPROCESSING, **plan.model_dump(mode="json", include={"model", "task"})}


def _under(prefix: str, weights: Mapping[str, Tensor]) -> Weights:
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


def save_encoder(path: Path, weights: Mapping[str, Tensor], plan: Plan) -> None:
    """The tensors get the architecture's own names. The head stays only where it names classes."""
    head = {name: tensor for name, tensor in weights.items() if plan.task.classes and name.startswith("head.")}
    write_atomically(path, serialize(_under("encoder.", weights) | head, describe_model(plan)))


def load_into(network: Network, path: Path) -> None:
    """Takes a run's model, a saved encoder, or published weights. A head that does not fit stays as it is."""
    weights = read_weights(path)
    expected = network.encoder.state_dict()
    found = _under("encoder.", weights)
    if layout_mismatch(expected, weights) is None or not found:
        found = {name: t for name, t in weights.items() if name in expected or not name.startswith(_CLASSIFIERS)}
    # Older published weights lack BatchNorm's counters, which change no output.
    found = {name: t for name, t in expected.items() if name.endswith("num_batches_tracked")} | found
    if problem := layout_mismatch(expected, found):
        raise DataError(f"{path} does not fit the encoder {network.settings.encoder!r}: {problem}.")
    network.encoder.load_state_dict(found)
    head = _under("head.", weights)
    if layout_mismatch(network.head.state_dict(), head) is None:
        network.head.load_state_dict(head)


def load_encoder(path: str | Path) -> Network:
    """The encoder in a file that fssl wrote, with its preprocessing, in eval mode on the CPU."""
    network = Network(validate(ModelSettings, read_description(Path(path)).get("model"), "model."))
    load_into(network, Path(path))
    return network.eval()
