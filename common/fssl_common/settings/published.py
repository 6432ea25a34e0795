"""The defaults that a run gets when it starts from published weights of one of timm's architectures."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fssl_common import registry
from fssl_common.errors import DataError
from fssl_common.settings.hub import HUB_OWNER, is_hub_name
from fssl_common.settings.layers import Tree, flatten, merge, nest, read_toml

LARGEST_DEFAULT_SIZE = 224
# Values of training.relative_learning_rate. A step moves a transformer's output most, and an adapter's least.
CONVOLUTIONAL_RATE, TRANSFORMER_RATE, ADAPTER_RATE = 4e-4, 1e-4, 4e-3


def with_published_defaults(defaults: Mapping[str, Any], *given: Mapping[str, Any]) -> Tree:
    """`defaults` are a preset's. The recipe wins over them, and whatever is `given` will win over both."""
    values = flatten(merge(defaults, *given))
    weights, encoder = str(values.get("initial_weights") or "none"), str(values.get("model.encoder", ""))
    if weights == "none":
        return dict(defaults)
    from fssl_common.models.checkpoints import weights_file
    from fssl_common.models.weights import read_description

    own: Tree = {}
    on_the_hub = is_hub_name(path := Path(weights).expanduser())
    with contextlib.suppress(DataError):  # A file of fssl's own knows its architecture and preprocessing.
        own = {} if on_the_hub else read_description(weights_file(path)).get("model", {})
    encoder = encoder or str(own.get("encoder"))
    if not (on_the_hub or encoder.startswith(registry.TIMM)):
        return dict(defaults)
    from fssl_common.models.encoders.timm_models import published_config

    name = weights.removeprefix(HUB_OWNER) if on_the_hub else encoder.removeprefix(registry.TIMM)
    recipe, sized = read_toml(Path(__file__).with_suffix(".toml")), {}
    model: Tree = {"encoder": registry.TIMM + name.partition(".")[0]}
    if config := published_config(name):
        model |= {"mean": config.mean, "std": config.std}
        sized = {"model": {"image_size": min(config.input_size[-1], LARGEST_DEFAULT_SIZE)}}
    model |= {key: own[key] for key in ("mean", "std", "image_size") if key in own}
    share = TRANSFORMER_RATE if config and config.fixed_input_size else CONVOLUTIONAL_RATE
    share = share if values.get("model.lora") in (None, "none") else ADAPTER_RATE
    chosen, training = flatten(merge(*given)), recipe["training"]
    for table in ("training", "pretraining.training")[: 1 + ("pretraining" in defaults)]:
        relative = {} if f"{table}.learning_rate" in chosen else {"relative_learning_rate": share}
        recipe = merge(recipe, nest({table: training | relative}))
    return merge(sized, defaults, recipe, {"model": model})
