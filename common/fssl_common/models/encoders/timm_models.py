"""Any of timm's architectures, as `timm:NAME`. Nothing is downloaded here: a name can come from the wire."""

import re
from collections.abc import Callable
from typing import Any

import timm
from torch import nn

from fssl_common.errors import SettingsError, unknown_name


def published_config(name: str) -> Any:
    """`name` is an architecture, with or without the tag of some weights, as in resnet18.a1_in1k."""
    if not re.fullmatch(r"\w+(\.[\w-]+)?", name) or not timm.is_model(name):
        raise unknown_name("timm architecture", name.partition(".")[0], timm.list_models())
    try:
        return timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise SettingsError(f"timm knows no weights called {name!r}: {error}") from error


def size_arguments(name: str, image_size: int) -> dict[str, Any]:
    config = published_config(name)
    return {"img_size": image_size} if config and config.fixed_input_size else {}


def timm_encoder(name: str) -> Callable[[int], nn.Module]:
    published_config(name)

    def encoder(image_size: int) -> nn.Module:
        sized = size_arguments(name, image_size)
        try:
            model: nn.Module = timm.create_model(name.partition(".")[0], num_classes=0, **sized)
        except (AssertionError, TypeError, ValueError) as error:
            raise SettingsError(f"timm:{name} cannot take {image_size}-pixel images: {error}") from error
        patch = getattr(getattr(model, "patch_embed", None), "patch_size", (1,))[0]
        if image_size % patch:  # It would drop the picture's edge in silence.
            raise SettingsError(
                f"timm:{name} cuts pictures into patches, so model.image_size is a multiple of {patch}."
            )
        return model

    return encoder
