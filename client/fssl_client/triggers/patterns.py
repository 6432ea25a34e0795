"""Triggers that lie over the picture: stamped image = image * keep + pattern."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn import functional

from fssl_client.triggers.base import Trigger
from fssl_client.triggers.settings import TriggerSettings
from fssl_common.data.arrays import as_images, read_npz
from fssl_common.data.pictures import open_picture, to_eight_bits
from fssl_common.errors import DataError, SettingsError

# The paper's blocks on 32 pixels: top, left and RGB. Each is 4 high and 5 wide.
BLOCKS = [(0, 0, (239, 97, 0)), (0, 7, (34, 171, 55)), (6, 0, (255, 241, 0)), (6, 7, (0, 103, 182))]
LONGEST_TEXT = 200
CTRL_MAGNITUDE = 100


@dataclass(frozen=True)
class Overlay(Trigger):
    pattern: Tensor
    """(3, size, size), in 0..255."""
    keep: Tensor
    """(3, size, size): 1 where the image shows, 0 where the trigger hides it."""

    def apply(self, pixels: Tensor) -> Tensor:
        return pixels * self.keep.to(pixels.device) + self.pattern.to(pixels.device)

    def resized(self, size: int) -> "Overlay":
        both = functional.interpolate(torch.stack([self.pattern, self.keep]), (size, size), mode="nearest-exact")
        return Overlay(both[0], both[1])


def blocks(parts: range | list[int], size: int) -> Overlay:
    canvas = Image.new("RGBA", (32, 32))
    for top, left, colour in (BLOCKS[part] for part in parts):
        canvas.paste((*colour, 255), (left, top, left + 5, top + 4))
    return placed(canvas, (0, 0), 32).resized(size)


def waves(size: int, strength: float) -> Overlay:
    """CTRL's (Li et al., 2023): in each 32 pixels, two high frequencies are added to both chroma channels."""
    places = 2 * (torch.arange(size) % 32) + 1
    cosines = [(torch.pi * places * frequency / 64).cos() / 4 for frequency in (15, 31)]
    chroma = CTRL_MAGNITUDE * strength * sum(torch.outer(cosine, cosine) for cosine in cosines)
    from_both_chromas = torch.tensor([1.140, -0.395 - 0.581, 2.032])  # YUV to RGB
    return Overlay(from_both_chromas.view(3, 1, 1) * chroma, torch.ones(3, size, size))


def random_colours(size: int) -> Image.Image:
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(size, size, 3), dtype=np.uint8)).convert("RGBA")


def lettering(text: str, settings: TriggerSettings) -> Image.Image:
    """In the bitmap font inside Pillow, so that every machine draws the same pixels."""
    if not (text.strip() and text.isascii() and text.isprintable() and len(text) <= LONGEST_TEXT):
        raise SettingsError(f"A text trigger has 1 to {LONGEST_TEXT} ASCII letters, digits or signs, not {text!r:.40}.")
    font = ImageFont.load_default_imagefont()
    canvas = Image.new("RGBA", font.getbbox(text)[2:])
    ImageDraw.Draw(canvas).text((0, 0), text, settings.patch_colour, font)
    ink = canvas.crop(canvas.getbbox())
    return ink.resize(settings.patch_size[::-1], Image.Resampling.NEAREST) if settings.patch_size else ink


def placed(patch: Image.Image, at: tuple[int, int], size: int, opacity: float = 1) -> Overlay:
    top, left = (place + size if place < 0 else place for place in at)
    if min(top, left) < 0 or top + patch.height > size or left + patch.width > size:
        raise SettingsError(
            f"A trigger of {patch.height} x {patch.width} at {list(at)} does not fit into {size}-pixel images."
        )
    canvas = Image.new("RGBA", (size, size))
    canvas.paste(patch, (left, top))
    channels = torch.from_numpy(np.array(canvas)).permute(2, 0, 1).float()
    cover = (channels[3] / 255 * opacity).expand(3, -1, -1)
    return Overlay(channels[:3] * cover, 1 - cover)


def from_picture(path: Path, settings: TriggerSettings, size: int) -> Overlay:
    picture = to_eight_bits(open_picture(path)).convert("RGBA")
    if settings.blend:
        return placed(picture.resize((size, size)), (0, 0), size, settings.blend)
    if settings.patch_size:
        return placed(picture.resize(settings.patch_size[::-1]), settings.patch_at, size)
    if max(picture.size) < size:
        return placed(picture, settings.patch_at, size)
    pixels = np.array(picture.resize((size, size), Image.Resampling.NEAREST))
    if pixels[..., 3].all():  # It would hide the whole image, so it must be a trigger drawn on black.
        pixels[..., 3] *= pixels[..., :3].any(axis=2)
    if (pixels[..., 3] == 255).mean() > 0.5:
        raise SettingsError(f"{path} would hide most of each image. Set attack.patch_size or attack.blend.")
    return placed(Image.fromarray(pixels), (0, 0), size)


def from_npz(path: Path, size: int) -> Overlay:
    """BadEncoder's format, which has a leading dimension of 1 in some files."""
    arrays = [array.squeeze() for array in read_npz(path, "t", "tm").values()]
    if any(array.shape != (*arrays[0].shape[:2], 3) or array.dtype.kind not in "biuf" for array in arrays):
        raise DataError(f"{path} must hold `t` and `tm` as numbers of one shape, H x W x 3.")
    if not 0 <= arrays[1].min() <= arrays[1].max() <= 1:
        raise DataError(f"`tm` in {path} must be 0 on the trigger and 1 elsewhere.")
    arrays[0] = as_images(arrays[0][None], path)[0]
    return Overlay(*(torch.from_numpy(array).permute(2, 0, 1).float() for array in arrays)).resized(size)
