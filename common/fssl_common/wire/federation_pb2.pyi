from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GetPlanRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetPlanResponse(_message.Message):
    __slots__ = ("plan_json",)
    PLAN_JSON_FIELD_NUMBER: _ClassVar[int]
    plan_json: str
    def __init__(self, plan_json: _Optional[str] = ...) -> None: ...

class JoinRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class JoinResponse(_message.Message):
    __slots__ = ("seat", "heartbeat_seconds")
    SEAT_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    seat: int
    heartbeat_seconds: float
    def __init__(self, seat: _Optional[int] = ..., heartbeat_seconds: _Optional[float] = ...) -> None: ...

class WaitForTaskRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Task(_message.Message):
    __slots__ = ("kind", "round", "rounds", "model", "plan_json", "clients", "fixed", "federation", "lanes")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        WAIT: _ClassVar[Task.Kind]
        TRAIN: _ClassVar[Task.Kind]
        FINISHED: _ClassVar[Task.Kind]
    WAIT: Task.Kind
    TRAIN: Task.Kind
    FINISHED: Task.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    PLAN_JSON_FIELD_NUMBER: _ClassVar[int]
    CLIENTS_FIELD_NUMBER: _ClassVar[int]
    FIXED_FIELD_NUMBER: _ClassVar[int]
    FEDERATION_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    kind: Task.Kind
    round: int
    rounds: int
    model: Blob
    plan_json: str
    clients: int
    fixed: Blob
    federation: str
    lanes: int
    def __init__(self, kind: _Optional[_Union[Task.Kind, str]] = ..., round: _Optional[int] = ..., rounds: _Optional[int] = ..., model: _Optional[_Union[Blob, _Mapping]] = ..., plan_json: _Optional[str] = ..., clients: _Optional[int] = ..., fixed: _Optional[_Union[Blob, _Mapping]] = ..., federation: _Optional[str] = ..., lanes: _Optional[int] = ...) -> None: ...

class Blob(_message.Message):
    __slots__ = ("size", "sha256")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    size: int
    sha256: str
    def __init__(self, size: _Optional[int] = ..., sha256: _Optional[str] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class HeartbeatRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class HeartbeatResponse(_message.Message):
    __slots__ = ("awaited_round",)
    AWAITED_ROUND_FIELD_NUMBER: _ClassVar[int]
    awaited_round: int
    def __init__(self, awaited_round: _Optional[int] = ...) -> None: ...

class DownloadModelRequest(_message.Message):
    __slots__ = ("sha256", "large_chunks")
    SHA256_FIELD_NUMBER: _ClassVar[int]
    LARGE_CHUNKS_FIELD_NUMBER: _ClassVar[int]
    sha256: str
    large_chunks: bool
    def __init__(self, sha256: _Optional[str] = ..., large_chunks: bool = ...) -> None: ...

class UploadHeader(_message.Message):
    __slots__ = ("round", "model", "samples", "loss", "lanes", "lane")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    LANE_FIELD_NUMBER: _ClassVar[int]
    round: int
    model: Blob
    samples: int
    loss: float
    lanes: int
    lane: int
    def __init__(self, round: _Optional[int] = ..., model: _Optional[_Union[Blob, _Mapping]] = ..., samples: _Optional[int] = ..., loss: _Optional[float] = ..., lanes: _Optional[int] = ..., lane: _Optional[int] = ...) -> None: ...

class UploadModelRequest(_message.Message):
    __slots__ = ("header", "data")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    header: UploadHeader
    data: bytes
    def __init__(self, header: _Optional[_Union[UploadHeader, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class UploadModelResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LeaveRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LeaveResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetStatusRequest(_message.Message):
    __slots__ = ("operator_token",)
    OPERATOR_TOKEN_FIELD_NUMBER: _ClassVar[int]
    operator_token: str
    def __init__(self, operator_token: _Optional[str] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("phase", "round", "rounds", "operator", "defense", "waiting_for", "awaited", "clients", "warning")
    class Phase(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        GATHERING: _ClassVar[Status.Phase]
        TRAINING: _ClassVar[Status.Phase]
        AGGREGATING: _ClassVar[Status.Phase]
        FINISHED: _ClassVar[Status.Phase]
    GATHERING: Status.Phase
    TRAINING: Status.Phase
    AGGREGATING: Status.Phase
    FINISHED: Status.Phase
    PHASE_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    OPERATOR_FIELD_NUMBER: _ClassVar[int]
    DEFENSE_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    AWAITED_FIELD_NUMBER: _ClassVar[int]
    CLIENTS_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    phase: Status.Phase
    round: int
    rounds: int
    operator: bool
    defense: str
    waiting_for: str
    awaited: _containers.RepeatedScalarFieldContainer[str]
    clients: _containers.RepeatedCompositeFieldContainer[ClientRecord]
    warning: str
    def __init__(self, phase: _Optional[_Union[Status.Phase, str]] = ..., round: _Optional[int] = ..., rounds: _Optional[int] = ..., operator: bool = ..., defense: _Optional[str] = ..., waiting_for: _Optional[str] = ..., awaited: _Optional[_Iterable[str]] = ..., clients: _Optional[_Iterable[_Union[ClientRecord, _Mapping]]] = ..., warning: _Optional[str] = ...) -> None: ...

class ClientRecord(_message.Message):
    __slots__ = ("id", "present", "accepted", "rejected", "refused", "missed", "left_out_in_a_row", "last_score", "last_reason")
    ID_FIELD_NUMBER: _ClassVar[int]
    PRESENT_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    REJECTED_FIELD_NUMBER: _ClassVar[int]
    REFUSED_FIELD_NUMBER: _ClassVar[int]
    MISSED_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_IN_A_ROW_FIELD_NUMBER: _ClassVar[int]
    LAST_SCORE_FIELD_NUMBER: _ClassVar[int]
    LAST_REASON_FIELD_NUMBER: _ClassVar[int]
    id: str
    present: bool
    accepted: int
    rejected: int
    refused: int
    missed: int
    left_out_in_a_row: int
    last_score: float
    last_reason: str
    def __init__(self, id: _Optional[str] = ..., present: bool = ..., accepted: _Optional[int] = ..., rejected: _Optional[int] = ..., refused: _Optional[int] = ..., missed: _Optional[int] = ..., left_out_in_a_row: _Optional[int] = ..., last_score: _Optional[float] = ..., last_reason: _Optional[str] = ...) -> None: ...
