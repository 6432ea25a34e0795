"""Settings that several attacks have, each described once."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from fssl_common.settings.plan import Share

Epochs = Annotated[NonNegativeInt, Field(description="Backdoor epochs.")]
LearningRate = Annotated[PositiveFloat, Field(description="Of the backdoor epochs.")]
GlobalPull = Annotated[
    Literal["adaptive"] | Share,
    Field(description="The weight of staying near the global model. `adaptive` is the backdoor's success there."),
]
DistanceWeight = Annotated[
    PositiveFloat,
    Field(description="Multiplies the squared distance to the global model, whose scale the paper leaves open."),
]
