"""The run folder. A round is committed at the moment its line in rounds.jsonl is whole.

docs/operations.md describes the format.
"""

import contextlib
import json
import os
import secrets
import shlex
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, TypeAdapter

from fssl_common.errors import RoundError, RunFolderError, SettingsError
from fssl_common.models.weights import Weights
from fssl_common.runtime.files import PRIVATE_FILE, PRIVATE_FOLDER, exclusive, write_atomically, write_json
from fssl_common.settings.layers import Tree
from fssl_common.wire.chunks import sha256
from fssl_common.wire.ids import ClientId
from fssl_server.storage import migration
from fssl_server.storage.records import RoundRecord

OPERATOR_TOKEN = "operator.token"


class Damage(RunFolderError):
    def __init__(self, folder: Path, what: str) -> None:
        super().__init__(
            f"{what} Put it back from a copy, or run this, which keeps all that is intact:\n"
            f"  fssl mend {shlex.quote(str(folder))}"
        )


class _Change(BaseModel):
    after_round: int
    changed: list[str]


class _Header(BaseModel):
    first_model_sha256: str
    settings: Tree | None
    """None where `fssl mend` found them lost."""
    contents: Tree
    resolved: Tree
    changes: list[_Change]
    keep_models: PositiveInt | None = None


class _Member(BaseModel, extra="forbid"):
    seat: NonNegativeInt
    token_sha256: str = Field(pattern="^[0-9a-f]+$")
    left: bool


class RunFolder:
    """Anyone may read at any time. Write only inside `locked`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.header = path / "run.json"
        self.log = path / "rounds.jsonl"
        self.newest_model = path / "model.safetensors"
        self.best_model = path / "best.safetensors"
        self.inspection = path / "inspection.safetensors"
        self.members = path / "clients.json"
        self.secret = path / "secret"
        self.address = path / "address"
        self.incoming = path / "incoming"
        self.curves = path / "tensorboard"
        self._parsed: dict[bytes, RoundRecord] = {}  # The lab asks for the records after every round.

    def model(self, number: int) -> Path:
        return self.path / "models" / f"round-{number:06}.safetensors"

    def state(self, number: int) -> Path:
        return self.path / "state" / f"round-{number:06}.safetensors"

    def recording(self, number: int) -> Path:
        return self.path / "recorded" / f"round-{number:06}"

    def evidence(self, number: int, client: str) -> Path:
        return self.path / "evidence" / f"round-{number:06}" / f"{client}.png"

    def all_evidence(self) -> list[tuple[int, Path]]:
        """Each file with its round, the latest first. A file's stem is its client."""
        rounds = sorted(self._numbered("evidence"), reverse=True)
        return [(number, file) for number, folder in rounds for file in sorted(folder.glob("*.png"))]

    def save_evidence(self, number: int, client: str, picture: bytes) -> None:
        path = self.evidence(number, client)
        path.parent.parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, picture)

    def kept_models(self) -> list[int]:
        return sorted(number for number, _ in self._numbered("models"))

    def recorded_rounds(self) -> list[int]:
        return sorted(number for number, _ in self._numbered("recorded"))

    def read_header(self) -> dict[str, Any]:
        """In today's format, whichever release wrote it."""
        if not self.header.exists():
            self._refuse_lost_header()
            raise RunFolderError(f"{self.path} is not a run folder: it has no run.json.")
        try:
            header = json.loads(self.header.read_bytes())
            if header["format"] > migration.FORMAT_VERSION:
                raise RunFolderError(
                    f"{self.path} has format version {header['format']}, and this fssl reads up to "
                    f"{migration.FORMAT_VERSION}. Upgrade fssl."
                )
            _Header.model_validate(header := migration.header(header))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Damage(self.path, f"{self.header} is damaged.") from error
        return dict(header)

    def read_members(self) -> dict[str, Any]:
        try:
            content = self.members.read_bytes() if self.members.exists() else b"{}"
            return {
                c: dict(member) for c, member in TypeAdapter(dict[ClientId, _Member]).validate_json(content).items()
            }
        except (ValueError, SettingsError) as error:
            raise Damage(self.path, f"{self.members} is damaged.") from error

    def read_secret(self) -> str:
        secret = self.secret.read_text(errors="replace").strip() if self.secret.exists() else ""
        digest = sha256(secret.encode())
        if not secret or self.read_header()["contents"].get("secret_sha256", digest) != digest:
            raise Damage(self.path, f"{self.secret} is missing or damaged.")
        return secret

    def read_state(self, record: RoundRecord) -> Weights:
        """What the defense remembered after this round."""
        path = self.state(record.round)
        content = path.read_bytes() if path.exists() else None
        if content is None and record.state_sha256 is None:
            return {}
        with contextlib.suppress(safetensors.SafetensorError, KeyError):
            if content and record.state_sha256 in (None, sha256(content)):
                state = safetensors.torch.load(content)
                return state if record.state_sha256 else migration.defense_state(record.defense, state)
        raise Damage(self.path, f"{path} is missing or damaged.")

    def records(self, count: int | None = None) -> list[RoundRecord]:
        """The first `count`, or all."""
        records = []
        for number, line in enumerate(self.lines()[:count], 1):
            try:
                records.append(self._parsed.get(line) or RoundRecord.model_validate_json(line))
            except ValueError as error:
                raise Damage(self.path, f"Line {number} of {self.log} is damaged.") from error
            if records[-1].round != number:
                raise Damage(self.path, f"Line {number} of {self.log} is for round {records[-1].round}.")
            self._parsed[line] = records[-1]
        return records

    def committed_model(self, records: list[RoundRecord]) -> bytes:
        """The model after the last of `records`."""
        digest = records[-1].model_sha256 if records else self.read_header()["first_model_sha256"]
        path = self.model(len(records))
        content = path.read_bytes() if path.exists() else b""
        if sha256(content) != digest:
            raise Damage(self.path, f"{path} is missing or damaged.")
        return content

    @contextmanager
    def locked(self) -> Iterator[None]:
        if not self.header.exists():
            self._refuse_lost_header()
            ours = (
                self.log,
                self.newest_model,
                self.best_model,
                self.incoming,
                self.recording(0).parent,
                self.state(0).parent,
                self.path / "evidence",
            )
            in_the_way = [path for path in ours if path.exists()]
            in_the_way += [path for number, path in self._numbered("models") if number]
            if in_the_way:
                raise RunFolderError(
                    f"{in_the_way[0]} is in the way: {self.path} has no run.json, so it is no run to resume. "
                    "Choose another folder."
                )
        self.path.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        with self.lock():
            yield

    def _refuse_lost_header(self) -> None:
        if self.log.exists() and self.model(0).exists():
            raise Damage(self.path, f"{self.header} is missing.")

    def lock(self) -> AbstractContextManager[None]:
        return exclusive(self.path / "server.lock", f"Another server is using {self.path}.")

    def token(self, name: str) -> str:
        """Random, and made anew where the file is missing or holds too little to be a secret."""
        path = self.path / name
        text = path.read_text(errors="replace").strip() if path.exists() else ""
        if len(text) < 16 or not text.isprintable():
            write_atomically(path, secrets.token_hex(32).encode(), PRIVATE_FILE)
        return path.read_text(errors="replace").strip()

    def create(self, header: dict[str, Any], model: bytes) -> None:
        self.model(0).parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
        write_atomically(self.model(0), model)
        write_json(self.header, {"format": migration.FORMAT_VERSION, "first_model_sha256": sha256(model), **header})

    def recover(self) -> bytes:
        """Undoes whatever a crash left of an uncommitted round, and returns the newest model."""
        last = len(self.lines())
        # A crash leaves at most the next round's model, and never as model.safetensors.
        later = [number for number in self.kept_models() if number > last]
        if later and (later != [last + 1] or not self.log.exists() or self._has_published_after(last)):
            raise Damage(self.path, f"{self.log} ends at round {last}, but there is a model of round {later[-1]}.")
        return self._reset()

    def _has_published_after(self, number: int) -> bool:
        newest, then = (
            path.read_bytes() if path.exists() else None for path in (self.newest_model, self.model(number))
        )
        return newest not in (None, then)

    def _reset(self) -> bytes:
        records = self.records()
        model = self.committed_model(records)
        write_atomically(self.log, b"".join(self.lines()), PRIVATE_FILE)
        for path in self._after(len(records)):
            _remove(path)
        _remove(self.incoming)
        self.incoming.mkdir(PRIVATE_FOLDER)
        write_atomically(self.newest_model, model, PRIVATE_FILE)
        self._publish_best()
        return model

    def commit(self, record: RoundRecord, model: bytes, state: bytes) -> None:
        write_atomically(self.model(record.round), model)
        self.state(record.round).parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
        write_atomically(self.state(record.round), state)
        with self.log.open("ab") as log:
            log.write(record.model_dump_json().encode() + b"\n")
            log.flush()
            os.fsync(log.fileno())
        write_atomically(self.newest_model, model, PRIVATE_FILE)
        if record.accuracy is not None and (self.best_round() == record.round or not self.best_model.exists()):
            self._publish_best()

    def best_round(self) -> int | None:
        """Of the kept models. Each counts by its gain over the first, since the operator's images may have changed."""
        gains = {
            r.round: r.accuracy - r.first_accuracy
            for r in self.records()
            if r.accuracy is not None and r.first_accuracy is not None
        }
        kept = [number for number in self.kept_models() if gains and (number in gains or number == 0)]
        return max(kept, key=lambda number: (gains.get(number, 0), number), default=None)

    def _publish_best(self) -> None:
        if (best := self.best_round()) is not None:
            with contextlib.suppress(Damage):  # Then the copy that is there is the only sound one.
                write_atomically(self.best_model, self.committed_model(self.records(best)), PRIVATE_FILE)

    def check_progress(self) -> None:
        """For a run that has had its last round."""
        if self.records()[-1].model_sha256 == self.read_header()["first_model_sha256"]:
            raise RoundError(f"No round has changed the model: {self.newest_model} is still the first one.")

    def last_healthy(self) -> int:
        return next((record.round for record in reversed(self.records()) if not record.remark), 0)

    def prune(self, recent: int, newest: int) -> None:
        """The first model always stays, and so do the last healthy one and the best."""
        spared = 0, self.last_healthy(), self.best_round()
        for number, path in (*self._numbered("models"), *self._numbered("state")):
            if number not in spared and not is_kept(number, newest - number, recent):
                path.unlink(missing_ok=True)

    def set_aside_after(self, number: int, aside: Path) -> None:
        """Makes `number` the newest round."""
        lines = self.lines()
        write_atomically(aside / self.log.name, b"".join(lines[number:]))
        # Copied and not moved, so that the run is whole if this is cut short.
        for path in self._after(number):
            copy = aside / path.relative_to(self.path)
            copy.parent.mkdir(exist_ok=True)
            (shutil.copytree if path.is_dir() else shutil.copy)(path, copy)
        if self.best_model.exists():
            shutil.move(self.best_model, aside)
        write_atomically(self.log, b"".join(lines[:number]), PRIVATE_FILE)
        self._reset()

    def lines(self) -> list[bytes]:
        """Without a last line that a crash has torn. One that merely lost its newline in an editor counts."""
        lines = self.log.read_bytes().splitlines(keepends=True) if self.log.exists() else []
        if lines and not lines[-1].endswith(b"\n"):
            try:
                RoundRecord.model_validate_json(lines[-1])
                lines[-1] += b"\n"
            except ValueError:
                lines.pop()
        return [line for line in lines if line.strip()]

    def _numbered(self, folder: str) -> list[tuple[int, Path]]:
        paths = (self.path / folder).glob("round-[0-9]*")
        return [(int(path.stem[6:]), path) for path in paths if path.stem[6:].isdecimal()]

    def _after(self, last: int) -> list[Path]:
        folders = ("models", "state", "recorded", "evidence")
        return [path for folder in folders for number, path in self._numbered(folder) if number > last]


def is_kept(number: int, age: int, recent: int) -> bool:
    """Beyond the `recent` ones, a round that 2, 4, 8 ... divides stays for twice that many rounds.

    So about one stays for each doubling of the age.
    """
    return age <= recent or age < 2 * (number & -number)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
