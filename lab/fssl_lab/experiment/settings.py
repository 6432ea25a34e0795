"""An experiment's settings, from a preset or a file."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from fssl_client.attacks.settings import AttackSettings, Episode
from fssl_common import registry
from fssl_common.errors import SettingsError, unknown_name
from fssl_common.settings.base import DeviceName, Settings, UserPath, validate
from fssl_common.settings.layers import Tree, merge, read_toml
from fssl_common.settings.plan import DIGIT_DEFAULTS, ModelSettings, Partition, Plan, Precision, TaskChoice, Training
from fssl_common.settings.plugins import over_defaults
from fssl_server.settings import Aggregation

PRESETS = {path.stem: path for path in sorted((Path(__file__).parents[1] / "presets").glob("*.toml"))}


class Data(Settings):
    name: str = "digits"
    """A data set's name, a folder of pictures, or .npz files. The monitor needs labels."""
    partition: Partition = Partition()


class Site(Settings):
    """A client that differs as real sites do: in how many images it has, and in how its camera sees."""

    images: PositiveInt | None = None
    """At most this many of its shard."""
    tint: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat] = (1, 1, 1)
    """Multiplies red, green and blue."""
    contrast: NonNegativeFloat = 1
    """Multiplies the distance from mid-grey."""
    blur: NonNegativeFloat = 0
    """The standard deviation of a Gaussian, in pixels."""


class Pretraining(Settings):
    rounds: NonNegativeInt = 0
    """Clean rounds under fedavg before the experiment's own. Their result is cached and shared."""
    clients_per_round: PositiveInt | None = None
    """By default all."""
    training: Training = Training()


class CampaignEpisode(Episode):
    attacker: PositiveInt | None = None
    """Counted from 1; by default all of them."""


class Campaign(AttackSettings):
    name: str = "badencoder"
    """A name from `fssl list attacks`, FILE.py:Name, or `none`. Keys beyond those below are that attack's own."""
    attackers: NonNegativeInt = 2
    """Malicious clients."""
    always_selected: bool = True
    """They take part in every round. Otherwise they are drawn like anyone else."""
    episodes: tuple[CampaignEpisode, ...] = ()
    """Tables of `start`, `trigger` with its shape, `target` or `reference`, and `attacker` (from 1; by default all)."""
    own_references: bool = False
    """Give each attacker another reference image of the target class (the paper's Table VIII)."""

    @model_validator(mode="before")
    @classmethod
    def _none_has_no_settings(cls, values: Any) -> Any:
        """So that one set of settings serves a run with the attack and one without."""
        idle = isinstance(values, dict) and values.get("name") == "none"
        return {key: value for key, value in values.items() if key in cls.model_fields} if idle else values

    @model_validator(mode="after")
    def _nothing_is_overruled(self) -> Self:
        firsts = [self.of_attacker(turn).by_episode()[0] for turn in range(self.attackers)]
        for key in ("trigger", "target", "reference"):
            given = getattr(self, key)
            if (
                firsts
                and given != Campaign.model_fields[key].default
                and given not in [getattr(f, key) for f in firsts]
            ):
                raise ValueError(f"{key} has no effect, as episodes give each attacker its own. Set attack.episodes.")
        return self

    def of_attacker(self, turn: int) -> AttackSettings:
        """`turn` counts from 0."""
        own = [e.model_dump(exclude={"attacker"}) for e in self.episodes if e.attacker in (None, turn + 1)]
        shared = {key: getattr(self, key) for key in AttackSettings.model_fields}
        return AttackSettings.model_validate(self.own | shared | {"episodes": own})


class MonitorSettings(Settings):
    data: str | None = None
    """Downstream data, on which accuracy and attack success are measured and the target is named."""
    neighbours: PositiveInt = 50
    """The k of kNN."""
    bank: PositiveInt | None = 5000
    """Labelled training images that kNN looks up. `none` is all."""
    test: PositiveInt | None = 2000
    """Test images. `none` is all."""
    every: PositiveInt | None = None
    """Measure only each so many rounds, besides the start, the round before the attack and the last one."""


class Experiment(Aggregation):
    incidental: ClassVar[Collection[str]] = {
        *("rounds", "launcher", "device", "workers", "keep_models", "record_uploads", "stop_on_defense_error"),
        "tensorboard",
    }

    seed: int = 0
    """Seeds everything: the first model, the partition, selection and training."""
    data: Data = Data()
    sites: tuple[Site, ...] = ()
    """Tables of `images`, `tint`, `contrast` and `blur`, for the first clients in turn."""
    model: ModelSettings = ModelSettings()
    task: TaskChoice = TaskChoice()
    initial_weights: UserPath | None = None
    """A file or a hub's name, from which pre-training starts."""
    pretraining: Pretraining = Pretraining()
    rounds: PositiveInt = 10
    """Rounds after pre-training, with the attack and the defense. They are counted from 1."""
    clients_per_round: PositiveInt | None = None
    """In those rounds, attackers included; by default all."""
    images_per_client: PositiveInt | None = None
    """In those rounds, a client uses at most this many of its images."""
    training: Training = Training()
    precision: Precision = "auto"
    attack: Campaign = Campaign()
    monitor: MonitorSettings = MonitorSettings()
    launcher: Literal["auto", "processes", "inline"] = "auto"
    """A real server and clients over gRPC, or the same code in one process, which `auto` takes on a GPU."""
    device: DeviceName = "auto"
    """For the server, the clients and the monitor."""
    threads: PositiveInt = 1
    """CPU threads of each trainer and of the server. It changes the last bits of the results."""
    workers: PositiveInt | None = None
    """Trainers that the inline launcher runs side by side; by default as many as the cores allow."""
    keep_models: PositiveInt | None = 10
    """Earlier models that stay in the run folder. `none` keeps all."""
    record_uploads: bool = False
    """Keep every round's uploads for `fssl inspect`."""
    tensorboard: bool = False
    """Write the curves into the run folder's `tensorboard/` as the rounds end."""
    stop_on_defense_error: bool = True
    """If the defense raises, stop at once, or a crash could be scored as rejecting an attacker."""

    @model_validator(mode="after")
    def _counts_fit(self) -> Self:
        clients = self.data.partition.shards
        if max(self.clients_per_round or 0, self.pretraining.clients_per_round or 0) > clients:
            raise ValueError(f"clients_per_round is more than the {clients} clients (data.partition.shards).")
        if self.attackers > clients or (self.attack.always_selected and self.attackers > self.round_size):
            raise ValueError("attack.attackers is more than the clients in a round.")
        if self.attack.own_references and self.attack.reference:
            raise ValueError("attack.own_references picks the references, so attack.reference cannot be given.")
        if not self.inspection.data and self.inspection.images > self.data.partition.held_out:
            raise ValueError("inspection.images is more than data.partition.held_out, from which they come.")
        return self

    @property
    def attackers(self) -> int:
        return 0 if self.attack.name == "none" else self.attack.attackers

    @property
    def round_size(self) -> int:
        return self.clients_per_round or self.data.partition.shards

    @property
    def clients(self) -> list[str]:
        count = self.data.partition.shards
        return [f"client-{number:0{len(str(count))}}" for number in range(1, count + 1)]

    def check_parts(self) -> None:
        """What validation alone cannot tell. It loads the defense, the attack and the encoder."""
        from fssl_client.attacks.base import checked_attack
        from fssl_common.tasks import task_of
        from fssl_server.defenses.base import make_defense

        task, defense = task_of(Plan(task=self.task)), make_defense(self.defense)
        defense.check_task(task)
        registry.load("encoder", self.model.encoder)
        if self.attack.name != "none":
            checked_attack(self.attack).check_task(task)
        needed, uploads = defense.min_uploads(), self.round_size
        if needed > uploads:
            raise SettingsError(f"{self.defense.name} needs {needed} uploads, but a round has {uploads} clients.")
        if strangers := self.client_weights.keys() - set(self.clients):
            raise unknown_name("client in client_weights", min(strangers), self.clients)


def read_layers(source: str) -> tuple[Tree, Tree]:
    """Of a preset or a file: the preset's values, and the file's own. A file may build on one with `base = "cpu"`."""
    if source not in PRESETS and not Path(source).is_file():
        raise SettingsError(f"{unknown_name('preset', source, PRESETS)} Nor is it a file.")
    values = read_toml(PRESETS.get(source, Path(source)))
    base = values.pop("base", None)
    if base is not None and base != "digits" and str(base) not in PRESETS:
        raise unknown_name("preset", str(base), PRESETS)
    below = read_toml(DIGIT_DEFAULTS) if base == "digits" else read_layers(base)[0] if base else {}
    return (merge(below, values), {}) if source in PRESETS else (below, values)


def preset_of(source: str) -> str:
    """The preset that `source` is, or builds on."""
    return source if source in PRESETS else str(read_toml(Path(source)).get("base", ""))


def load_experiment(source: str, overrides: Mapping[str, Any] | None = None) -> Experiment:
    return validate(Experiment, over_defaults(*read_layers(source), overrides or {}))
