"""From a trigger's settings to the trigger."""

import re
from pathlib import Path

from PIL import Image

from fssl_client.triggers import patterns
from fssl_client.triggers.base import Trigger
from fssl_client.triggers.filters import ColourFilter, Warp
from fssl_client.triggers.patterns import BLOCKS, placed, random_colours
from fssl_client.triggers.settings import SHAPED_BY, TEXT_PREFIX, TriggerSettings
from fssl_common.errors import SettingsError
from fssl_common.runtime.seeds import derive_seed

NOISE_OPACITY = 0.15
TEXTURE_CELLS = 10


def is_file_name(trigger: str) -> bool:
    return trigger not in SHAPED_BY and not trigger.startswith(TEXT_PREFIX)


def whole_trigger(settings: TriggerSettings, size: int) -> Trigger:
    """What success is measured with: a coordinated trigger has all four blocks."""
    (height, width), strength = settings.patch_size or (4, 4), settings.strength or 1
    match settings.trigger:
        case "single" | "coordinated":
            return patterns.blocks(range(len(BLOCKS)), size)
        case "patch":
            return placed(Image.new("RGBA", (width, height), settings.patch_colour), settings.patch_at, size)
        case "texture":
            cells = random_colours(TEXTURE_CELLS).resize((width, height), Image.Resampling.NEAREST)
            return placed(cells, settings.patch_at, size)
        case "noise":
            return placed(random_colours(size), (0, 0), size, settings.blend or NOISE_OPACITY)
        case "frequency":
            return patterns.waves(size, strength)
        case "warp":
            return Warp(size, strength)
        case "colour":
            return ColourFilter(strength)
        case name if name.startswith(TEXT_PREFIX):
            return placed(patterns.lettering(name.removeprefix(TEXT_PREFIX), settings), settings.patch_at, size)
    if not (path := Path(settings.trigger).expanduser()).is_file():
        known = f"{', '.join(SHAPED_BY)}, text:WORD"
        raise SettingsError(f"The trigger {settings.trigger!r} is no file, nor one of: {known}.")
    is_npz = path.suffix.lower() == ".npz"
    return patterns.from_npz(path, size) if is_npz else patterns.from_picture(path, settings, size)


def planted_trigger(settings: TriggerSettings, part: int | None, client: str, size: int) -> Trigger:
    if settings.trigger != "coordinated":
        return whole_trigger(settings, size)
    if part is None:  # Numbered ids, such as site-1 to site-4, get different parts.
        number = re.search(r"[0-9]+$", client)
        part = int(number[0]) if number else derive_seed(client)
    return patterns.blocks([(part - 1) % len(BLOCKS)], size)
