"""Model files that describe themselves."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from fssl_common import registry
from fssl_common.errors import DataError
from fssl_common.models.checkpoints import fitted, read_checkpoint
from fssl_common.models.network import Network, build_network
from fssl_common.models.weights import (
    layout_mismatch,
    prefixed,
    read_description,
    serialize,
    under,
    unusable_value,
)
from fssl_common.runtime.files import write_atomically
from fssl_common.settings.plan import Plan, foreign_plan

PREPROCESSING = "RGB; resize to image_size x image_size (bicubic, no crop); (pixel / 255 - mean) / std"


def describe_model(plan: Plan) -> dict[str, Any]:
    return {"preprocessing": PREPROCESSING, **plan.model_dump(mode="json", include={"model", "task"})}


def read_plan(path: Path) -> Plan:
    """The model and the task that a file of fssl's names."""
    description = read_description(path)
    return foreign_plan({key: description.get(key) for key in ("model", "task")})


def save_encoder(path: Path, weights: Mapping[str, Tensor], plan: Plan) -> None:
    """The tensors get the architecture's own names. The head stays only where it names classes."""
    head = prefixed("head.", under("head.", weights)) if plan.task.own.get("classes") else {}
    write_atomically(path, serialize(under("encoder.", weights) | head, describe_model(plan)))


def load_into(network: Network, path: Path) -> None:
    """Takes a run's model, a saved encoder, or published weights. A head that does not fit stays as it is."""
    weights = read_checkpoint(path)
    found, problems = fitted(network.encoder, weights)
    if problems:
        raise DataError(f"{path} does not fit the encoder {network.settings.encoder!r}: {'; '.join(problems)}.")
    network.encoder.load_state_dict(found)
    head = under("head.", weights)
    if layout_mismatch(network.head.state_dict(), head) is None:
        network.head.load_state_dict(head)
    for name, tensor in network.state_dict().items():
        if problem := unusable_value(name, tensor):
            raise DataError(f"{path} cannot be used: {problem}.")


def load_encoder(path: str | Path, plugin: str | None = None) -> Network:
    """The encoder in a file that fssl wrote, with its preprocessing, in eval mode on the CPU.

    Args:
        path: A client's saved encoder, or a run's `model.safetensors`.
        plugin: `FILE.py:function`, where the architecture came from a file.

    Raises:
        DataError: The file is unreadable, or fssl did not write it.
        SettingsError: Its architecture is not known here.

    Example:
        >>> import fssl, torch
        >>> summary = fssl.run("quick", out="runs/first", defense="krum")
        >>> encoder = fssl.load_encoder("runs/first/model.safetensors")
        >>> size = encoder.settings.image_size
        >>> encoder(torch.rand(5, 3, size, size)).shape
        torch.Size([5, 128])
    """
    if plugin:
        registry.add_file(plugin)
    network = build_network(read_plan(Path(path)).model)
    load_into(network, Path(path))
    return network.eval()
