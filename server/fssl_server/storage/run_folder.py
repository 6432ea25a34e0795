"""The run folder. A round is committed at the moment its line in rounds.jsonl is whole.

docs/operations.md describes the format.
"""

import fcntl
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fssl_common.errors import RunFolderError
from fssl_common.runtime.files import write_atomically, write_json
from fssl_common.wire.chunks import sha256
from fssl_server.storage.records import RoundRecord

FORMAT_VERSION = 1
OPERATOR_TOKEN = "operator.token"
# Each part is private itself, since the folder may be one that the user made.
PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700


class RunFolderBusy(RunFolderError):
    pass


@contextmanager
def exclusive(lock_file: Path, busy: str) -> Iterator[None]:
    """The kernel drops the lock with its holder, however that one dies."""
    with lock_file.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RunFolderBusy(busy) from None
        yield


class RunFolder:
    """Anyone may read at any time. Write only inside `locked`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.header = path / "run.json"
        self.log = path / "rounds.jsonl"
        self.newest_model = path / "model.safetensors"
        self.inspection = path / "inspection.safetensors"
        self.members = path / "clients.json"
        self.address = path / "address"
        self.incoming = path / "incoming"
        self._parsed: dict[bytes, RoundRecord] = {}  # The lab asks for the records after every round.

    def model(self, number: int) -> Path:
        return self.path / "models" / f"round-{number:06}.safetensors"

    def state(self, number: int) -> Path:
        return self.path / "state" / f"round-{number:06}.safetensors"

    def recording(self, number: int) -> Path:
        return self.path / "recorded" / f"round-{number:06}"

    def evidence(self, number: int, client: str) -> Path:
        return self.path / "evidence" / f"round-{number:06}" / f"{client}.png"

    def save_evidence(self, number: int, client: str, picture: bytes) -> None:
        path = self.evidence(number, client)
        path.parent.parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, picture)

    def kept_models(self) -> list[int]:
        return sorted(number for number, _ in self._numbered("models"))

    def recorded_rounds(self) -> list[int]:
        return sorted(number for number, _ in self._numbered("recorded"))

    def read_json(self, path: Path) -> Any:
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise RunFolderError(f"{path} is damaged: {error}") from error

    def read_header(self) -> dict[str, Any]:
        if not self.header.exists():
            raise RunFolderError(f"{self.path} is not a run folder: it has no run.json.")
        header = self.read_json(self.header)
        version = header.get("format") if isinstance(header, dict) else None
        if version != FORMAT_VERSION:
            raise RunFolderError(
                f"{self.path} has format version {version}, and this fssl reads {FORMAT_VERSION}. Upgrade fssl."
            )
        return dict(header)

    def records(self) -> list[RoundRecord]:
        records = []
        for number, line in enumerate(self._lines(), 1):
            try:
                records.append(self._parsed.get(line) or RoundRecord.model_validate_json(line))
            except ValueError as error:
                raise RunFolderError(f"Line {number} of {self.log} is damaged.") from error
            if records[-1].round != number:
                raise RunFolderError(f"Line {number} of {self.log} is for round {records[-1].round}.")
            self._parsed[line] = records[-1]
        return records

    def _committed_model(self, records: list[RoundRecord]) -> bytes:
        """The model after the last of `records`."""
        digest = records[-1].model_sha256 if records else self.read_header()["first_model_sha256"]
        path = self.model(len(records))
        content = path.read_bytes() if path.exists() else b""
        if sha256(content) != digest:
            raise RunFolderError(f"{path} is missing or damaged. `fssl rollback` returns to an earlier round.")
        return content

    @contextmanager
    def locked(self) -> Iterator[None]:
        if not self.header.exists():
            ours = (
                self.log,
                self.newest_model,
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
        with exclusive(self.path / "server.lock", f"Another server is using {self.path}."):
            yield

    def private_text(self, name: str) -> str:
        """Random, made on first use, and readable by the owner only."""
        path = self.path / name
        if not path.exists():
            write_atomically(path, secrets.token_hex(32).encode(), PRIVATE_FILE)
        return path.read_text().strip()

    def create(self, header: dict[str, Any], model: bytes) -> None:
        self.model(0).parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
        write_atomically(self.model(0), model)
        write_json(self.header, {"format": FORMAT_VERSION, "first_model_sha256": sha256(model), **header})

    def recover(self) -> bytes:
        """Undoes whatever a crash left of an uncommitted round, and returns the newest model."""
        last = len(self._lines())
        # A crash leaves at most the next round's model, and never as model.safetensors.
        later = [number for number in self.kept_models() if number > last]
        if later and (later != [last + 1] or not self.log.exists() or self._was_published(last + 1)):
            raise RunFolderError(
                f"{self.log} ends at round {last}, but there is a model of round {later[-1]}. Put the whole file "
                f"back, or set the later models aside with `fssl rollback --to {last}`."
            )
        return self._reset()

    def _was_published(self, number: int) -> bool:
        """Unless the round changed nothing, which makes its model the same file as the one before."""
        files = (self.newest_model, self.model(number), self.model(number - 1))
        newest, this, before = (path.read_bytes() if path.exists() else None for path in files)
        return newest == this != before

    def _reset(self) -> bytes:
        records = self.records()
        model = self._committed_model(records)
        write_atomically(self.log, b"".join(self._lines()), PRIVATE_FILE)
        for path in self._after(len(records)):
            _remove(path)
        _remove(self.incoming)
        self.incoming.mkdir(PRIVATE_FOLDER)
        write_atomically(self.newest_model, model, PRIVATE_FILE)
        return model

    def commit(self, record: RoundRecord, model: bytes, state: bytes | None) -> None:
        write_atomically(self.model(record.round), model)
        if state is not None:
            self.state(record.round).parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
            write_atomically(self.state(record.round), state)
        with self.log.open("ab") as log:
            log.write(record.model_dump_json().encode() + b"\n")
            log.flush()
            os.fsync(log.fileno())
        write_atomically(self.newest_model, model, PRIVATE_FILE)

    def prune(self, oldest_kept: int) -> None:
        """The first model always stays."""
        for number, path in (*self._numbered("models"), *self._numbered("state")):
            if 0 < number < oldest_kept:
                path.unlink(missing_ok=True)

    def roll_back(self, number: int) -> Path:
        """Makes `number` the newest round. Later ones move to a folder, which is returned."""
        lines, kept = self._lines(), self.kept_models()
        earlier = [round for round in kept if round <= len(lines) and round < max(len(lines), *kept)]
        if number not in earlier:
            listing = ", ".join(map(str, earlier)) or "none"
            raise RunFolderError(f"{self.path} keeps no earlier model of round {number}. It keeps: {listing}.")
        self._committed_model(self.records()[:number])
        aside = Path(tempfile.mkdtemp(prefix=f"rolled-back-to-{number}-", dir=self.path))
        write_atomically(aside / self.log.name, b"".join(lines[number:]))
        # Copied and not moved, so that the run is whole if this is cut short.
        for path in self._after(number):
            copy = aside / path.relative_to(self.path)
            copy.parent.mkdir(exist_ok=True)
            (shutil.copytree if path.is_dir() else shutil.copy)(path, copy)
        write_atomically(self.log, b"".join(lines[:number]), PRIVATE_FILE)
        self._reset()
        return aside

    def _lines(self) -> list[bytes]:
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


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
