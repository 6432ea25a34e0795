"""A client's own settings. How to train comes from the server; none of these goes to it, but for the id."""

import secrets
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from fssl_client.attacks.settings import AttackSettings
from fssl_common.runtime.commands import DEFAULT_ADDRESS
from fssl_common.settings.base import DeviceName, Settings, UserPath
from fssl_common.wire.ids import ClientId


class ClientSettings(Settings):
    server: str = DEFAULT_ADDRESS
    """HOST:PORT."""
    id: ClientId = Field(default_factory=lambda: f"client-{secrets.token_hex(3)}")
    """By default the certificate's name, or without TLS a random one."""
    data: str | None = None
    """This client's images: a folder or an .npz file. By default a shard of the federation's named data set."""
    shard: NonNegativeInt | None = None
    """Which shard; by default the next in order of joining. With `data`, a shard of that and not all of it."""
    memory_gib: NonNegativeFloat = 4
    """Images that would take more than this, once resized, are read from their files for each step."""
    device: DeviceName = "auto"
    """Where training runs."""
    threads: PositiveInt | None = None
    """CPU threads. By default all cores, or a fair share of them if the server is on this machine."""
    tls: UserPath | None = None
    """This client's folder from `fssl certs`."""
    insecure: bool = False
    """Allow plain text beyond loopback."""
    out: UserPath | None = None
    """Where to save the finished encoder."""
    give_up_after: PositiveFloat | None = None
    """Seconds without a server after which the client exits. By default it keeps trying."""
    role: Literal["benign", "malicious"] = "benign"
    """A malicious client runs `attack`."""
    attack: AttackSettings = AttackSettings()
    state_dir: UserPath | None = None
    """What outlasts a restart: a task's local state (by default in runs/clients/ID), and an attacker's memory."""
    plugins: tuple[str, ...] = ()
    """Each as FILE.py:Name: the federation's task or encoder, where it is not installed."""
    log_format: Literal["text", "json"] = "text"
    """`json` writes one object a line."""

    @model_validator(mode="after")
    def _attacks_are_meant(self) -> Self:
        if self.role == "benign" and self.attack != AttackSettings():
            raise ValueError("Attack settings have no effect on a benign client. Add --role malicious.")
        return self
