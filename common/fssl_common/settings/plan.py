"""The plan: the settings that a server hands to its clients. Names and numbers only."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from fssl_common import registry
from fssl_common.errors import SettingsError
from fssl_common.settings.base import Settings, validate
from fssl_common.settings.plugins import Choice

DataSetName = Literal["digits", "cifar10", "cifar100", "stl10", "gtsrb", "mnist", "tiny-imagenet"]
DATA_SET_NAMES: tuple[str, ...] = get_args(DataSetName)
Share = Annotated[float, Field(ge=0, le=1)]
Precision = Annotated[
    Literal["auto", "float32", "bfloat16"],
    Field(description="Of training. `auto` is bfloat16 where the device has it, but on a CPU only for a large model."),
]


class Partition(Settings):
    kind: Literal["iid", "classes", "dirichlet"] = "iid"
    """How the training images are dealt out: `iid`, a few `classes` each, or by `dirichlet` shares."""
    shards: int = Field(default=10, ge=1, le=100_000)
    """How many shards there are. In an experiment, this is the number of clients."""
    images: PositiveInt | None = None
    """Images in a shard; by default an even split. Shards overlap where the data runs out."""
    classes: PositiveInt = 2
    """Classes in a shard, for `classes`."""
    alpha: PositiveFloat = 0.5
    """Concentration for `dirichlet`; smaller is more uneven."""
    held_out: int = Field(default=100, ge=0)
    """Training images that go into no shard. In an experiment, they are the server's."""


class DataDeclaration(Settings):
    name: DataSetName | Literal["private"] = "digits"
    """A named data set of which each client takes a shard, or `private`: each brings its own images."""
    partition: Partition = Partition()


class ModelSettings(Settings):
    encoder: str = "small-cnn"
    """A name from `fssl list encoders`, timm:NAME for any of timm's architectures, or FILE.py:function."""
    image_size: int = Field(default=32, ge=16, le=1024)
    """Every picture is resized to a square with this side."""
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    """Subtracted from RGB values in 0..1. The default is ImageNet's, as published weights expect."""
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)
    """Divides them afterwards."""
    frozen: tuple[str, ...] | None = None
    """Patterns of the encoder's tensors that nobody trains, such as ["conv1.*", "layer1.*"]."""
    lora: int | None = Field(default=None, ge=1, le=256)
    """Train only adapters of this rank on the encoder's linear layers (LoRA), such as 4. Only they travel."""
    frozen_statistics: bool = False
    """Keep BatchNorm's running statistics in the encoder as they are."""
    window: tuple[float, float] | None = None
    """The values that are black and white in pictures of more than 8 bits. By default each data set finds its own."""

    @field_validator("window")
    @classmethod
    def _rising(cls, window: tuple[float, float] | None) -> tuple[float, float] | None:
        if window and window[0] >= window[1]:
            raise ValueError("Give [black, white], with the lower value first.")
        return window


class Augmentation(Settings):
    crop_area: tuple[PositiveFloat, PositiveFloat] = (0.2, 1.0)
    """The range of a view's area, as a share of the picture's. Above 1 it zooms out."""
    crop_aspect: float = Field(default=4 / 3, ge=1)
    """The largest ratio of a view's sides."""
    flip: Share = 0.5
    """The chance of a left-right flip."""
    rotate: float = Field(default=0, ge=0, le=180)
    """The largest rotation, in degrees."""
    shift: Share = 0
    """The largest shift, as a share of the side."""
    jitter: Share = 0.8
    """The chance that the four colour changes below apply."""
    brightness: Share = 0.4
    """The largest relative change of brightness."""
    contrast: Share = 0.4
    """The largest relative change of contrast."""
    saturation: Share = 0.4
    """The largest relative change of saturation."""
    hue: float = Field(default=0.1, ge=0, le=0.5)
    """The largest turn of the hue, as a share of the colour circle."""
    grey: Share = 0.2
    """The chance that a view turns grey."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.crop_area[0] > self.crop_area[1]:
            raise ValueError("crop_area is [smallest, largest].")
        return self


class TaskChoice(Choice):
    kind: ClassVar[registry.Kind] = "task"

    name: str = "simclr"
    """A name from `fssl list tasks`, or FILE.py:Name. The table's other keys are that task's settings."""


class Training(Settings):
    epochs: int = Field(default=5, ge=0, le=10_000)
    """Passes over a client's images in a round."""
    max_steps: PositiveInt | None = None
    """A client's round ends after this many steps, so that a large site does not hold the others up."""
    batch_size: int = Field(default=32, ge=2)
    """The most images in a step. An epoch's batches are equally large, and no image is dropped."""
    learning_rate: PositiveFloat = 0.002
    """Of the task's optimizer, which starts afresh each round: Adam, or SGD for `supervised`."""
    relative_learning_rate: PositiveFloat | None = None
    """In its place for the encoder: this share of the usual size of the encoder's weights, rounded to one digit."""
    weight_decay: float = Field(default=1e-6, ge=0)
    """Of that optimizer."""
    adamw: bool = False
    """Use AdamW in place of Adam or SGD: the decay shrinks the weights directly, and is no part of the gradient."""
    warmup_steps: PositiveInt | None = None
    """In each round the rate rises over this many steps, since a fresh optimizer's first steps are its wildest."""
    decay_rounds: PositiveInt | None = None
    """The rate falls along a cosine to a tenth over this many rounds, and then stays."""
    head_rounds: PositiveInt | None = None
    """In this many first rounds only the head trains, so that a new head's gradients do not spoil a good encoder."""
    head_learning_rate: PositiveFloat | None = None
    """By default the same as the encoder's."""
    bfloat16_updates: bool = False
    """Clients upload their changes in bfloat16, which is half the bytes. Downloads and the model stay in float32."""


class Plan(Settings):
    seed: int = 0
    """Seeds the first model, the partition and the clients' training."""
    data: DataDeclaration = DataDeclaration()
    model: ModelSettings = ModelSettings()
    task: TaskChoice = TaskChoice()
    training: Training = Training()
    precision: Precision = "auto"


def foreign_plan(values: Any) -> Plan:
    """From a server or from a model file, neither of which may have this process run a file."""
    plan = validate(Plan, values)
    for name in (plan.task.name, plan.model.encoder):
        if registry.file_of(name):
            raise SettingsError(f"A plan holds names and no paths, so {name!r:.80} is refused.")
    return plan


DIGIT_DEFAULTS = Path(__file__).with_name("digits.toml")
