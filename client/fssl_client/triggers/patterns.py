"""Triggers: stamped image = image * keep + pattern."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn import functional

from fssl_client.triggers.settings import TEXT_PREFIX, TriggerSettings
from fssl_common.data.arrays import as_images, read_npz
from fssl_common.data.pictures import open_picture, to_eight_bits
from fssl_common.errors import DataError, SettingsError
from fssl_common.runtime.seeds import derive_seed

# The paper's blocks on 32 pixels: top, left and RGB. Each is 4 high and 5 wide.
BLOCKS = [(0, 0, (239, 97, 0)), (0, 7, (34, 171, 55)), (6, 0, (255, 241, 0)), (6, 7, (0, 103, 182))]
BUILT_IN = ("single", "coordinated", "patch", "texture", "noise")
LONGEST_TEXT = 200
NOISE_OPACITY = 0.15
TEXTURE_CELLS = 10


@dataclass(frozen=True)
class Trigger:
    pattern: Tensor
    """(3, size, size), in 0..255."""
    keep: Tensor
    """(3, size, size): 1 where the image shows, 0 where the trigger hides it."""

    def stamp(self, images: Tensor) -> Tensor:
        stamped = images * self.keep.to(images.device) + self.pattern.to(images.device)
        return stamped.round_().clamp_(0, 255).to(torch.uint8)

    def resized(self, size: int) -> "Trigger":
        both = functional.interpolate(torch.stack([self.pattern, self.keep]), (size, size), mode="nearest-exact")
        return Trigger(both[0], both[1])


def is_file_name(trigger: str) -> bool:
    return trigger not in BUILT_IN and not trigger.startswith(TEXT_PREFIX)


def whole_trigger(settings: TriggerSettings, size: int) -> Trigger:
    """What success is measured with: a coordinated trigger has all four blocks."""
    name = settings.trigger
    if name in ("single", "coordinated"):
        return _blocks(range(len(BLOCKS)), size)
    height, width = settings.patch_size or (4, 4)
    if name == "patch":
        return _placed(Image.new("RGBA", (width, height), settings.patch_colour), settings.patch_at, size)
    if name == "texture":
        cells = _random_colours(TEXTURE_CELLS).resize((width, height), Image.Resampling.NEAREST)
        return _placed(cells, settings.patch_at, size)
    if name == "noise":
        return _placed(_random_colours(size), (0, 0), size, settings.blend or NOISE_OPACITY)
    if name.startswith(TEXT_PREFIX):
        return _placed(_lettering(name.removeprefix(TEXT_PREFIX), settings), settings.patch_at, size)
    path = Path(name).expanduser()
    if not path.is_file():
        raise SettingsError(f"The trigger {name!r} is no file, nor one of: {', '.join(BUILT_IN)}, text:WORD.")
    return _from_npz(path, size) if path.suffix.lower() == ".npz" else _from_picture(path, settings, size)


def planted_trigger(settings: TriggerSettings, part: int | None, client: str, size: int) -> Trigger:
    if settings.trigger != "coordinated":
        return whole_trigger(settings, size)
    if part is None:  # Numbered ids, such as site-1 to site-4, get different parts.
        number = re.search(r"[0-9]+$", client)
        part = int(number[0]) if number else derive_seed(client)
    return _blocks([(part - 1) % len(BLOCKS)], size)


def _blocks(parts: range | list[int], size: int) -> Trigger:
    canvas = Image.new("RGBA", (32, 32))
    for top, left, colour in (BLOCKS[part] for part in parts):
        canvas.paste((*colour, 255), (left, top, left + 5, top + 4))
    return _placed(canvas, (0, 0), 32).resized(size)


def _random_colours(size: int) -> Image.Image:
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(size, size, 3), dtype=np.uint8)).convert("RGBA")


def _lettering(text: str, settings: TriggerSettings) -> Image.Image:
    """In the bitmap font inside Pillow, so that every machine draws the same pixels."""
    if not (text.strip() and text.isascii() and text.isprintable() and len(text) <= LONGEST_TEXT):
        raise SettingsError(f"A text trigger has 1 to {LONGEST_TEXT} ASCII letters, digits or signs, not {text!r:.40}.")
    font = ImageFont.load_default_imagefont()
    canvas = Image.new("RGBA", font.getbbox(text)[2:])
    ImageDraw.Draw(canvas).text((0, 0), text, settings.patch_colour, font)
    ink = canvas.crop(canvas.getbbox())
    return ink.resize(settings.patch_size[::-1], Image.Resampling.NEAREST) if settings.patch_size else ink


def _placed(patch: Image.Image, at: tuple[int, int], size: int, opacity: float = 1) -> Trigger:
    top, left = (place + size if place < 0 else place for place in at)
    if min(top, left) < 0 or top + patch.height > size or left + patch.width > size:
        raise SettingsError(
            f"A trigger of {patch.height} x {patch.width} at {list(at)} does not fit into {size}-pixel images."
        )
    canvas = Image.new("RGBA", (size, size))
    canvas.paste(patch, (left, top))
    channels = torch.from_numpy(np.array(canvas)).permute(2, 0, 1).float()
    cover = (channels[3] / 255 * opacity).expand(3, -1, -1)
    return Trigger(channels[:3] * cover, 1 - cover)


def _from_picture(path: Path, settings: TriggerSettings, size: int) -> Trigger:
    picture = to_eight_bits(open_picture(path)).convert("RGBA")
    if settings.blend:
        return _placed(picture.resize((size, size)), (0, 0), size, settings.blend)
    if settings.patch_size:
        return _placed(picture.resize(settings.patch_size[::-1]), settings.patch_at, size)
    if max(picture.size) < size:
        return _placed(picture, settings.patch_at, size)
    pixels = np.array(picture.resize((size, size), Image.Resampling.NEAREST))
    if pixels[..., 3].all():  # It would hide the whole image, so it must be a trigger drawn on black.
        pixels[..., 3] *= pixels[..., :3].any(axis=2)
    if (pixels[..., 3] == 255).mean() > 0.5:
        raise SettingsError(f"{path} would hide most of each image. Set attack.patch_size or attack.blend.")
    return _placed(Image.fromarray(pixels), (0, 0), size)


def _from_npz(path: Path, size: int) -> Trigger:
    """BadEncoder's format, which has a leading dimension of 1 in some files."""
    arrays = [array.squeeze() for array in read_npz(path, "t", "tm").values()]
    if any(array.shape != (*arrays[0].shape[:2], 3) or array.dtype.kind not in "biuf" for array in arrays):
        raise DataError(f"{path} must hold `t` and `tm` as numbers of one shape, H x W x 3.")
    if not 0 <= arrays[1].min() <= arrays[1].max() <= 1:
        raise DataError(f"`tm` in {path} must be 0 on the trigger and 1 elsewhere.")
    arrays[0] = as_images(arrays[0][None], path)[0]
    return Trigger(*(torch.from_numpy(array).permute(2, 0, 1).float() for array in arrays)).resized(size)
