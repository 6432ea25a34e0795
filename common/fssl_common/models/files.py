"""Model files that describe themselves."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from fssl_common import registry
from fssl_common.errors import DataError
from fssl_common.models.checkpoints import fitted, read_checkpoint, weights_file
from fssl_common.models.lora import merged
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
from fssl_common.settings.base import validate
from fssl_common.settings.layers import Tree, merge
from fssl_common.settings.plan import ModelSettings, Plan, foreign_plan
from fssl_common.settings.published import with_published_defaults

PREPROCESSING = "RGB; resize to image_size x image_size (bicubic, no crop); (pixel / 255 - mean) / std"


def describe_model(plan: Plan) -> dict[str, Any]:
    return {"preprocessing": PREPROCESSING, **plan.model_dump(mode="json", include={"model", "task"})}


def read_plan(path: Path) -> Plan:
    """The model and the task that a file of fssl's names."""
    description = read_description(path)
    return foreign_plan({key: description.get(key) for key in ("model", "task")})


def model_settings(path: Path, given: Tree) -> ModelSettings:
    """Of any model file, folder or hub's name. What is `given` wins over what the file says of itself."""
    try:
        own = read_plan(weights_file(path)).model.model_dump()
    except DataError as error:
        published = with_published_defaults({}, {"initial_weights": str(path), "model": given}).get("model", {})
        own = {key: value for key, value in published.items() if key != "frozen_statistics"}
        if "encoder" not in own | given:
            hint = "\nIf it is a model, name its architecture, as in --set model.encoder=timm:resnet18."
            raise DataError(f"{error}{hint * weights_file(path).is_file()}") from error
    return validate(ModelSettings, merge(own, given), "model.")


def open_encoder(path: Path, given: Tree) -> Network:
    """As `model_settings` describes it, with any adapters merged."""
    network = build_network(without_adapters(model_settings(path, given)))
    load_into(network, path)
    return network.eval()


def save_encoder(path: Path, weights: Mapping[str, Tensor], plan: Plan) -> None:
    """The tensors get the architecture's own names, with adapters merged. A head stays only where it names classes."""
    head = prefixed("head.", under("head.", weights)) if plan.task.own.get("classes") else {}
    plain = plan.model_copy(update={"model": without_adapters(plan.model)})
    write_atomically(path, serialize(merged(under("encoder.", weights)) | head, describe_model(plain)))


def without_adapters(model: ModelSettings) -> ModelSettings:
    return model.model_copy(update={"lora": None})


def load_into(network: Network, path: Path) -> None:
    """Takes a run's model, a saved encoder, or published weights. A head that does not fit stays as it is."""
    weights = read_checkpoint(path)
    found, problems = fitted(network.encoder, weights)
    if problems:
        misfit = f"{path} does not fit the encoder {network.settings.encoder!r}: {'; '.join(problems)}."
        raise DataError(f"{misfit} The setting model.encoder names the architecture, as in timm:resnet18.")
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
        path: A client's saved encoder, or a run's folder or `model.safetensors`.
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
    network = build_network(without_adapters(read_plan(weights_file(Path(path))).model))
    load_into(network, Path(path))
    return network.use_precision("auto").eval()
