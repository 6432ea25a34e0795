"""The server's settings: the plan that clients get, and what stays with the operator."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from fssl_common import registry
from fssl_common.runtime.commands import DEFAULT_ADDRESS, DEFAULT_RUN_DIR
from fssl_common.settings.base import DeviceName, Settings, UserPath, validate
from fssl_common.settings.layers import merge, read_toml
from fssl_common.settings.plan import DIGIT_DEFAULTS, Plan
from fssl_common.settings.plugins import Choice, over_defaults
from fssl_common.wire.ids import ClientId

DEFAULT_DEFENSE = "sentry"


class DefenseChoice(Choice):
    kind: ClassVar[registry.Kind] = "defense"

    name: str = DEFAULT_DEFENSE
    """A name from `fssl list defenses`, or FILE.py:Name. The table's other keys are that defense's settings."""

    def for_run_under(self, name: str | None) -> Self:
        """The command that began a run under the former default still resumes it."""
        unnamed = "name" not in self.model_fields_set
        return self.model_copy(update={"name": name}) if unnamed and name == "triggerscan" else self


class Inspection(Settings):
    data: str | None = None
    """The server's images: a path, a data set's name, or `noise`. By default, images that are in no shard."""
    images: int = Field(default=100, ge=1, le=10_000)
    """At most this many of them are used."""


class Bounds(Settings):
    max_change: PositiveFloat | None = 100
    """Refuse an upload in which a tensor moved by more than this many times its own size."""
    max_lead: PositiveFloat | None = 5
    """Shrink a tensor's change to the round's median if it is this many times that, and over half its size."""


class Limits(Settings):
    clients: PositiveInt = 1000
    """Ids that the server remembers. Absent ones make room for new ones."""
    stall_seconds: PositiveFloat = 60
    """An upload that sends no chunk for this long is dropped, and may be tried again."""


class Aggregation(Settings):
    """What happens to a round's uploads. Experiments and `fssl inspect` share these."""

    defense: DefenseChoice = DefenseChoice()
    inspection: Inspection = Inspection()
    bounds: Bounds = Bounds()
    weighting: Literal["auto", "equal", "samples"] = "auto"
    """`samples` is the claimed count, capped at twice the median. `auto` is that for fedavg, else `equal`."""
    client_weights: dict[ClientId, PositiveFloat] = Field(default_factory=dict)
    """Weights by id, in place of `weighting`. An id that is not listed has 1."""
    step_size: PositiveFloat = 1
    """The server's eta: the model moves this many times the way to the defense's aggregate."""
    health_check: bool = True
    """Measure each new model on the server's images, and commit none that has collapsed."""
    stop_on_defense_error: bool = False
    """If the defense raises, stop at once. By default an upload that provokes the error is looked for, and rejected."""


class ServerSettings(Plan, Aggregation):
    # Files may move, so the definition has their content instead.
    incidental: ClassVar[Collection[str]] = {
        *("inspection", "initial_weights", "secret", "plugins", "run_dir", "tls", "insecure", "listen", "metrics"),
        *("rounds", "min_clients", "deadline", "quorum", "absent_after", "max_idle_rounds", "stop_on_defense_error"),
        *("limits", "keep_models", "record_uploads", "monitor_data", "device", "threads", "log_format"),
        "tensorboard",
    }

    rounds: PositiveInt = 20
    """The run ends after this round. Raise it to continue a finished run."""
    min_clients: PositiveInt | None = None
    """Clients that must join before the first round; no round is smaller. By default 3, or the defense's need."""
    clients_per_round: PositiveInt | None = None
    """How many are drawn for a round. By default all who are present."""
    always_select: tuple[ClientId, ...] = ()
    """Ids that skip the draw."""
    roster: tuple[ClientId, ...] = ()
    """If given, only these ids may join, and each draw is from all of them, present or not, so it repeats."""
    deadline: PositiveFloat | None = 1800
    """Seconds that a round waits for every selected client."""
    quorum: float = Field(default=0.66, ge=0, le=1)
    """After the deadline, more than this share of the selected clients must have uploaded: two of three will do."""
    absent_after: PositiveFloat = 20
    """Seconds of silence after which a client counts as absent, and its id is free."""
    max_idle_rounds: PositiveInt | None = 5
    """Rounds that keep the model as it was do not count, and this many in a row stop the server. `none` counts them."""
    limits: Limits = Limits()
    initial_weights: UserPath | None = None
    """Where to start: a run's model, a saved encoder, a checkpoint, or a hub's name such as timm/resnet18.a1_in1k."""
    initial_check: Literal["scan", "repair"] | None = None
    """`scan` refuses initial weights in which it finds a trigger. `repair` repairs them, and then does the same."""
    plugins: tuple[str, ...] = ()
    """Each as FILE.py:Name. A setting may then name it without the file."""
    secret: str | None = Field(default=None, pattern=r"^\S(.*\S)?$")
    """Seeds the server's own draws. Set it only in experiments; by default it is random."""
    run_dir: UserPath = Path(DEFAULT_RUN_DIR)
    """The run folder. If it holds a run, that run is resumed."""
    keep_models: PositiveInt | None = 10
    """The last models kept for `fssl rollback`. Older ones are kept at doubling intervals. `none` keeps all."""
    record_uploads: bool = False
    """Keep every round's uploads for `fssl inspect`. It costs a model's size for each."""
    monitor_data: str | None = None
    """Labelled images on which each new model's accuracy is measured."""
    tensorboard: bool = False
    """Write the curves into the run folder's `tensorboard/` as the rounds end."""
    listen: str = DEFAULT_ADDRESS
    """HOST:PORT. Port 0 takes a free one, and the run folder's `address` file tells which."""
    tls: UserPath | None = None
    """The server's folder from `fssl certs`."""
    insecure: bool = False
    """Allow plain text beyond loopback."""
    device: DeviceName = "auto"
    """Where inspection and aggregation run."""
    threads: PositiveInt | None = None
    """CPU threads for that work; by default all cores."""
    metrics: str | None = None
    """HOST:PORT for Prometheus. It has no authentication, so keep it from the clients."""
    log_format: Literal["text", "json"] = "text"
    """`json` writes one object a line."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.data.name == "private" and not self.inspection.data:
            raise ValueError("With private data the server needs images of its own: --inspection-data PATH.")
        if self.initial_check and not self.initial_weights:
            raise ValueError("initial_check has no effect without initial_weights.")
        if self.initial_check and self.inspection.data == "noise":
            raise ValueError("initial_check needs real pictures as inspection.data, and not noise.")
        if self.clients_per_round and len(self.always_select) > self.clients_per_round:
            raise ValueError("always_select has more ids than clients_per_round.")
        if self.roster and (strangers := set(self.always_select) - set(self.roster)):
            raise ValueError(f"always_select names {min(strangers)}, which is not on the roster.")
        return self

    @property
    def plan(self) -> Plan:
        return Plan(**{key: getattr(self, key) for key in Plan.model_fields})


def server_settings(values: dict[str, Any]) -> ServerSettings:
    """Own inspection images suggest own data, and the digits bring the training that suits them."""
    inspection = values.get("inspection")
    own_images = isinstance(inspection, dict) and inspection.get("data") not in (None, "none", "noise")
    values = merge({"data": {"name": "private" if own_images else "digits"}}, values)
    settings = validate(ServerSettings, values)
    for plugin in settings.plugins:
        registry.add_file(plugin)
    defaults = read_toml(DIGIT_DEFAULTS) if settings.data.name == "digits" else {}
    return validate(ServerSettings, over_defaults(defaults, values))
