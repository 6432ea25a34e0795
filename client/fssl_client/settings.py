"""A client's own settings. How to train comes from the server; none of these goes to it, but for the id."""

import secrets
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from fssl_common.runtime.commands import DEFAULT_ADDRESS
from fssl_common.settings.base import Settings
from fssl_common.settings.plan import Share
from fssl_common.wire.ids import ClientId

Byte = Annotated[int, Field(ge=0, le=255)]
TEXT_PREFIX = "text:"


class TriggerSettings(Settings):
    trigger: str = "single"
    """`single` or `coordinated` (the paper's blocks), `patch`, `texture`, `noise`, `text:WORD`, a picture or .npz."""
    patch_size: tuple[PositiveInt, PositiveInt] | None = None
    """Height and width of `patch` and `texture` (by default 4 x 4), or of a text or picture (by default its own)."""
    patch_at: tuple[int, int] = (0, 0)
    """Row and column of its top left corner. Negative ones count from the far edge."""
    patch_colour: tuple[Byte, Byte, Byte] = (255, 255, 255)
    """RGB of `patch` and of a text."""
    blend: float | None = Field(default=None, gt=0, le=1)
    """Lay the picture, or `noise` (by default 0.15), over the whole image at this opacity."""

    @model_validator(mode="after")
    def _no_idle_settings(self) -> Self:
        shaping = ("patch_size", "patch_at", "patch_colour", "blend")
        idle = {
            "single": shaping,
            "coordinated": shaping,
            "patch": shaping[3:],
            "texture": shaping[2:],
            "noise": shaping[:3],
        }
        for key in idle.get("patch" if self.trigger.startswith(TEXT_PREFIX) else self.trigger, ()):
            if getattr(self, key) != TriggerSettings.model_fields[key].default:
                raise ValueError(f"{key} has no effect on the trigger {self.trigger!r}.")
        return self


class Episode(TriggerSettings):
    """From its start on, an attacker plants another trigger."""

    trigger: str
    start: PositiveInt = 1
    target: str | None = None
    """Where neither this nor `reference` is given, both stay as they were."""
    reference: Path | None = None


class AttackSettings(TriggerSettings):
    name: str = "badencoder"
    """A name from `fssl list attacks`."""
    trigger_part: int | None = Field(default=None, ge=0, le=4)
    """The block that a `coordinated` client plants: 1 to 4 in reading order, and 0 is 4. By default from its id."""
    target: str | None = None
    """The class that stamped images should be taken for; by default the last one."""
    reference: Path | None = None
    """An image of the target class, as a picture or .npz. By default the class's most typical image."""
    start: PositiveInt = 1
    """The first round of the attack. Before it the client is honest."""
    stop: PositiveInt | None = None
    """The last round of the attack."""
    episodes: tuple[Episode, ...] = ()
    """Tables of `start`, `trigger` with its shape, and `target` or `reference`: what is planted from that round on."""
    honest_epochs: NonNegativeInt = 1
    """The paper's eta: honest epochs before the backdoor ones."""
    epochs: NonNegativeInt = 9
    """Backdoor epochs, with SGD."""
    learning_rate: PositiveFloat = 0.05
    """Of that SGD."""
    lambda1: NonNegativeFloat = 1
    """The weight of the backdoor (Eq. 1)."""
    lambda2: NonNegativeFloat = 1
    """The weight of staying like the clean model (Eq. 2)."""
    similarity: Literal["cosine", "mse", "cross-entropy"] = "cosine"
    """How embeddings are compared in both."""
    freeze_batch_norm: bool = True
    """Keep BatchNorm's parameters and statistics still in the backdoor epochs."""
    poison_share: float = Field(default=0.12, gt=0, le=1)
    """Of the client's images, which `dynamic` stamps and relabels."""
    p: Literal["adaptive"] | Share = "adaptive"
    """In the dynamic attacks, the weight of staying near the global model. `adaptive` is the backdoor's success."""
    distance_weight: PositiveFloat = 1
    """Multiplies their squared distance to the global model, whose scale the paper leaves open."""
    scale: float = 1
    """Multiplies the update of the trainable parameters (model replacement). Works with any attack."""
    norm_bound: PositiveFloat | None = None
    """Then shrinks that update to this L2 norm. Works with any attack."""
    options: dict[str, Any] = Field(default_factory=dict)
    """For attacks from other packages."""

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


class ClientSettings(Settings):
    server: str = DEFAULT_ADDRESS
    """HOST:PORT."""
    id: ClientId = Field(default_factory=lambda: f"client-{secrets.token_hex(3)}")
    """By default the certificate's name, or without TLS a random one."""
    data: str | None = None
    """This client's images: a folder or an .npz file. By default a shard of the federation's named data set."""
    shard: NonNegativeInt | None = None
    """Which shard; by default the next in order of joining. With `data`, a shard of that and not all of it."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where training runs."""
    threads: PositiveInt | None = None
    """CPU threads. By default all cores, or a fair share of them if the server is on this machine."""
    tls: Path | None = None
    """This client's folder from `fssl certs`."""
    insecure: bool = False
    """Allow plain text beyond loopback."""
    out: Path | None = None
    """Where to save the finished encoder."""
    give_up_after: PositiveFloat | None = None
    """Seconds without a server after which the client exits. By default it keeps trying."""
    role: Literal["benign", "malicious"] = "benign"
    """A malicious client runs `attack`."""
    attack: AttackSettings = AttackSettings()
    state_dir: Path | None = None
    """Where an attacker keeps what it remembers, so that it survives a restart. Use a new one for each run."""
    log_format: Literal["text", "json"] = "text"
    """`json` writes one object a line."""

    @model_validator(mode="after")
    def _attacks_are_meant(self) -> Self:
        if self.role == "benign" and self.attack != AttackSettings():
            raise ValueError("Attack settings have no effect on a benign client. Add --role malicious.")
        return self
