"""Making a damaged run folder usable again. All that is intact stays, and what is replaced is set aside."""

import contextlib
import secrets
import shutil
import tempfile
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

from fssl_common import registry
from fssl_common.errors import DataError, RunFolderError
from fssl_common.models.weights import read_description
from fssl_common.runtime.files import PRIVATE_FILE, PRIVATE_FOLDER, write_atomically, write_json
from fssl_common.settings.layers import Tree
from fssl_common.wire.chunks import sha256
from fssl_server.storage.migration import FORMAT_VERSION
from fssl_server.storage.records import RoundRecord
from fssl_server.storage.run_folder import Damage, RunFolder
from fssl_server.storage.startup import saved_settings

MOST_GARBLED_DIGITS = 8


def mend(folder: RunFolder) -> list[str]:
    """Returns what was done, in sentences."""
    if not (folder.kept_models() or (folder.log.exists() and folder.newest_model.exists())):
        raise RunFolderError(f"{folder.path} is not a run folder: it has no models.")
    with folder.lock():
        return _Mending(folder).run()


def _is_damaged(read: Callable[[], object]) -> bool:
    try:
        read()
    except Damage:
        return True
    return False


def _digest(path: Path) -> str:
    return sha256(path.read_bytes()) if path.exists() else ""


class _Mending:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._deeds = folder, list[str]()

    @cached_property
    def _aside(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="damaged-", dir=self._folder.path))

    def run(self) -> list[str]:
        folder = self._folder
        if not folder.header.exists() or _is_damaged(lambda: saved_settings(folder)):
            self._replace(folder.header, "The next start records its settings in it, so give the run's own.")
            lost: Tree = {"settings": None, "contents": {}, "resolved": {}, "changes": [], "keep_models": None}
            write_json(
                folder.header, {"format": FORMAT_VERSION, "first_model_sha256": _digest(folder.model(0)), **lost}
            )
        if _is_damaged(folder.read_secret):
            self._replace(folder.secret, "With a new secret, the server's draws change from here on.")
            write_atomically(folder.secret, secrets.token_hex(32).encode(), PRIVATE_FILE)
            header = folder.read_header()
            # Which images the server takes follows the secret too.
            contents = {key: mark for key, mark in header["contents"].items() if key == "initial_weights_sha256"}
            write_json(folder.header, header | {"contents": contents})
        if _is_damaged(folder.read_members):
            self._replace(folder.members, "The clients join again by themselves.")
        if _is_damaged(folder.recover) or _is_damaged(lambda: list(map(folder.read_state, folder.records()[-1:]))):
            self._mend_rounds()
        return [*self._deeds, f"What was replaced is in {self._aside}."] if self._deeds else []

    def _replace(self, path: Path, consequence: str) -> None:
        self._deeds.append(f"{path} was damaged. {consequence}")
        if path.exists():
            shutil.move(path, self._aside / "-".join(path.relative_to(self._folder.path).parts))

    def _mend_rounds(self) -> None:
        folder, intact = self._folder, self._intact_records()
        folder.model(0).parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
        newest, kept = _digest(folder.newest_model), folder.kept_models()
        # The last model may be what a crash left of a round, while the one before is still the published one.
        committed = kept[:-1] if kept and newest in ("", _digest(folder.model(kept[-1] - 1))) else kept
        records = [intact.get(n) or self._stand_in(n, intact) for n in range(1, max([0, *intact, *committed]) + 1)]
        last = next((record.round for record in reversed(records) if self._has_its_model(record, newest)), 0)
        if not last:
            try:
                folder.committed_model([])
            except Damage:
                raise RunFolderError(f"{folder.path} has no intact model left.") from None
        else:
            self._mend_state(records[:last])
        if lost := [str(record.round) for record in records if record.round not in intact]:
            self._deeds.append(
                f"{folder.log} had lost the verdicts of these rounds, and says so now: {', '.join(lost)}."
            )
        if last < len(records):
            self._deeds.append(f"The run is back at round {last}, whose model is the newest intact one.")
        if newest and newest != _digest(folder.model(last)):
            shutil.copy(folder.newest_model, self._aside)
        if folder.log.exists():
            shutil.copy(folder.log, self._aside / f"whole-{folder.log.name}")
        write_atomically(folder.log, "".join(r.model_dump_json() + "\n" for r in records).encode(), PRIVATE_FILE)
        folder.set_aside_after(last, self._aside)
        self._deeds = self._deeds or [f"{folder.log} was damaged, and is written anew."]

    def _intact_records(self) -> dict[int, RoundRecord]:
        """A flipped bit can also change a line's round number, or join two lines."""
        lines, parsed = self._folder.lines(), []
        for line in lines:
            with contextlib.suppress(ValueError):
                parsed.append(RoundRecord.model_validate_json(line))
        intact: dict[int, RoundRecord] = {}
        last, most = 0, max([len(lines), *self._folder.kept_models()])
        for record, following in zip(parsed, [*parsed[1:], None], strict=False):
            if last < record.round <= most and (
                record.round == last + 1 or not following or following.round > record.round
            ):
                intact[last := record.round] = record
        return intact

    def _stand_in(self, number: int, intact: dict[int, RoundRecord]) -> RoundRecord:
        settings = saved_settings(self._folder)
        defense = settings.defense.name if settings else intact[max(intact)].defense if intact else ""
        return RoundRecord(
            round=number,
            time="",
            seconds=0,
            aggregation_seconds=0,
            defense=registry.bare(defense),
            model_sha256=self._digest_in_damaged_log(number),
            model_kept=None,
            selected=[],
            missing=[],
            refusals=[],
            verdicts=[],
            lost=True,
        )

    def _digest_in_damaged_log(self, number: int) -> str:
        """The last line may still tell which of the newest model's two files is sound."""
        newest, is_last = _digest(self._folder.newest_model), number == max([0, *self._folder.kept_models()])
        in_last_line = newest and newest.encode() in b"".join(self._folder.lines()[number - 1 :])
        return newest if is_last and in_last_line else _digest(self._folder.model(number))

    def _has_its_model(self, record: RoundRecord, newest: str) -> bool:
        """The log, the round's file and model.safetensors are three witnesses, of which two must agree.

        Either file may be a copy of the other, so together they outvote only a digest that is all but theirs.
        """
        path = self._folder.model(record.round)
        own = _digest(path)
        if newest and record.model_sha256 == newest != own:
            self._replace(path, "It is back, from model.safetensors.")
            write_atomically(path, self._folder.newest_model.read_bytes())
        elif own and own == newest and sum(map(str.__ne__, own, record.model_sha256)) <= MOST_GARBLED_DIGITS:
            record.model_sha256 = own
        elif own != record.model_sha256:
            return False
        try:
            read_description(path)
        except DataError:
            return False
        return True

    def _mend_state(self, records: list[RoundRecord]) -> None:
        folder, last = self._folder, records[-1]
        if not _is_damaged(partial(folder.read_state, last)):
            return
        alike = (r for r in reversed(records[:-1]) if r.defense == last.defense and folder.state(r.round).exists())
        earlier = next((record for record in alike if not _is_damaged(partial(folder.read_state, record))), None)
        memory = f"what it knew after round {earlier.round}" if earlier else "no memory of earlier rounds"
        self._replace(folder.state(last.round), f"The defense goes on with {memory}.")
        last.state_sha256 = earlier.state_sha256 if earlier else None
        if earlier:
            write_atomically(folder.state(last.round), folder.state(earlier.round).read_bytes())
