"""Which trigger, and its shape."""

from typing import Annotated, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from fssl_common.settings.base import Settings

Byte = Annotated[int, Field(ge=0, le=255)]
TEXT_PREFIX = "text:"
_PATCH = ("patch_size", "patch_at", "patch_colour")
# The built-in triggers, and the settings that each takes.
SHAPED_BY: dict[str, tuple[str, ...]] = {
    "single": (),
    "coordinated": (),
    "patch": _PATCH,
    "texture": ("patch_size", "patch_at"),
    "noise": ("blend",),
    **dict.fromkeys(("warp", "frequency", "colour"), ("strength",)),
}


class TriggerSettings(Settings):
    trigger: str = "single"
    """single, coordinated, patch, texture, noise, warp, frequency, colour, text:WORD, a picture or an .npz file."""
    patch_size: tuple[PositiveInt, PositiveInt] | None = None
    """Height and width of `patch` and `texture` (by default 4 x 4), or of a text or picture (by default its own)."""
    patch_at: tuple[int, int] = (0, 0)
    """Row and column of its top left corner. Negative ones count from the far edge."""
    patch_colour: tuple[Byte, Byte, Byte] = (255, 255, 255)
    """RGB of `patch` and of a text."""
    blend: float | None = Field(default=None, gt=0, le=1)
    """Lay the picture, or `noise` (by default 0.15), over the whole image at this opacity."""
    strength: PositiveFloat | None = None
    """Multiplies the change that `warp`, `frequency` or `colour` makes."""

    @model_validator(mode="after")
    def _no_idle_settings(self) -> Self:
        used = SHAPED_BY.get("patch" if self.trigger.startswith(TEXT_PREFIX) else self.trigger, (*_PATCH, "blend"))
        for key in sorted(TriggerSettings.model_fields.keys() - {"trigger", *used}):
            if getattr(self, key) != TriggerSettings.model_fields[key].default:
                raise ValueError(f"{key} has no effect on the trigger {self.trigger!r}.")
        return self
