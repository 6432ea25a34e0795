"""The settings that every attack has. Each attack's own are the fields of its class."""

from typing import Any, ClassVar, Self

from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from fssl_client.triggers.settings import TriggerSettings
from fssl_common import registry
from fssl_common.settings.base import ClassName, UserPath
from fssl_common.settings.plugins import Choice


class Episode(TriggerSettings):
    """From its start on, an attacker plants another trigger."""

    trigger: str
    start: PositiveInt = 1
    target: ClassName = None
    """Where neither this nor `reference` is given, both stay as they were."""
    reference: UserPath | None = None


class AttackSettings(Choice, TriggerSettings):
    model_config = ConfigDict(extra="allow")

    kind: ClassVar[registry.Kind] = "attack"

    name: str = "badencoder"
    """A name from `fssl list attacks`, or FILE.py:Name. Keys beyond those below are that attack's own settings."""
    trigger_part: int | None = Field(default=None, ge=0, le=4)
    """The block that a `coordinated` client plants: 1 to 4 in reading order, and 0 is 4. By default from its id."""
    target: ClassName = None
    """The class that stamped images should be taken for; by default the last one."""
    reference: UserPath | None = None
    """An image of the target class, as a picture or .npz. By default the class's most typical image."""
    common_images: UserPath | None = None
    """An .npz file that colluding clients share, to which `a3fl` and `iba` fit their trigger. Experiments supply it."""
    start: PositiveInt = 1
    """The first round of the attack. Before it the client is honest."""
    stop: PositiveInt | None = None
    """The last round of the attack."""
    episodes: tuple[Episode, ...] = ()
    """Tables of `start`, `trigger` with its shape, and `target` or `reference`: what is planted from that round on."""
    scale: float = 1
    """Multiplies the update of the trainable parameters (model replacement). Works with any attack."""
    norm_bound: PositiveFloat | None = None
    """Then shrinks that update to this L2 norm. Works with any attack."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Unchecked values, for an attack of your own that declares no fields."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.stop is not None and self.stop < self.start:
            raise ValueError("stop comes before start.")
        return self

    def is_active(self, round_number: int) -> bool:
        return self.start <= round_number <= (self.stop or round_number)

    def by_episode(self) -> list[Self]:
        """The attack as plain ones without episodes, by their start. Each lasts until the next one starts."""
        current = self.model_copy(update={"episodes": ()})
        by_start = {self.start: current}
        for episode in sorted(self.episodes, key=lambda episode: episode.start):
            aim = ("target", "reference") if episode.target is not None or episode.reference else ()
            changes = {key: getattr(episode, key) for key in (*TriggerSettings.model_fields, *aim)}
            current = current.model_copy(update=changes | {"start": max(episode.start, self.start)})
            by_start[current.start] = current
        return [attack for start, attack in by_start.items() if start <= (self.stop or start)]
