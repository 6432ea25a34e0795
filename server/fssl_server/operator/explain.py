"""What a run's records say of one client, and what its operator can do next."""

import io
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from PIL import Image

from fssl_common.errors import unknown_name
from fssl_common.models.weights import read_weights
from fssl_common.runtime.files import PRIVATE_FILE, PRIVATE_FOLDER, write_atomically
from fssl_common.runtime.tables import render_table
from fssl_server.storage.records import Fate
from fssl_server.storage.run_folder import RunFolder
from fssl_server.storage.startup import saved_settings

SHOWN_ROUNDS = 10
PICTURE_SIDE, GAP = 256, 8


def explain(folder: RunFolder, client: str) -> Iterator[str]:
    """In paragraphs."""
    folder.read_header()
    records = folder.records()
    by_round, lost = {r.round: r.fates() for r in records}, [record.round for record in records if record.lost]
    known = sorted({name for fates in by_round.values() for name in fates})
    if client not in known:
        raise unknown_name("client", client, known)
    fates = {number: each[client] for number, each in by_round.items() if client in each}
    counts = ", ".join(f"{count} {kind}" for kind, count in Counter(fate.kind for fate in fates.values()).items())
    yield f"{client} was selected in {len(fates)} rounds: {counts}."
    if lost:
        yield f"The verdicts of these rounds are lost, so it may have entered them: {_ranges(lost)}."
    suspect = [number for number, fate in fates.items() if fate.kind in ("rejected", "refused")]
    verdicts = {number: fate.verdict for number, fate in fates.items() if fate.verdict}
    if nearness := {number: v.score / v.limit for number, v in verdicts.items() if v.score and v.limit}:
        worst = max(nearness, key=nearness.__getitem__)
        yield f"Its highest score was {nearness[worst]:.1f} times the limit, in round {worst}."
    if suspect:
        yield from _findings(folder, client, {number: fates[number] for number in suspect})
    else:
        yield "Nothing was found against it. That is no proof that it is honest. If you distrust it:"
    entered = sorted([number for number, fate in fates.items() if fate.entered] + lost)
    yield from _next_steps(folder, client, entered, min(suspect, default=len(records) + 1), records[-1].selected)


def _findings(folder: RunFolder, client: str, fates: dict[int, Fate]) -> Iterator[str]:
    suspect = list(fates)
    rows = [(number, fates[number].kind, fates[number].reason) for number in suspect[-SHOWN_ROUNDS:]]
    yield f"It was left out in these rounds: {_ranges(suspect)}. The last reasons:"
    yield render_table(["round", "verdict", "reason"], rows)
    if pictured := [number for number in suspect if folder.evidence(number, client).exists()]:
        yield (
            f"In round {pictured[-1]}, the defense found a mark that changes what this client's model sees. "
            f"One of the server's pictures, without and with that mark, is in {_picture(folder, pictured[-1], client)}."
        )
    yield "An honest site whose pictures are unlike the others' is left out now and then. If you distrust this one:"


def _next_steps(
    folder: RunFolder, client: str, entered: list[int], first_suspect: int, last_selected: list[str]
) -> Iterator[str]:
    settings = saved_settings(folder)
    others = [name for name in (settings and settings.roster) or folder.read_members() if name != client]
    roster = shlex.quote("roster=[" + ",".join(f'"{name}"' for name in others) + "]")
    remaining = set(others) & set(last_selected)
    without_it = f"--set {roster} --set min_clients={max(1, len(remaining))}"
    yield f"Shut it out. Under TLS:\n  fssl certs bar -- {client}"
    yield f"Without TLS, start the server again with:\n  --change-settings {without_it}"
    if not entered:
        yield "None of its uploads entered the model, so there is nothing to undo."
        return
    run = shlex.quote(str(folder.path))
    yield (
        f"Its uploads entered the model, or may have, in these rounds: {_ranges(entered)}. "
        "To go back, stop the server, run one of these, and start the server again."
    )
    steps = {}
    for aim, first in (("it was suspect", first_suspect), ("any of its uploads", entered[0])):
        if first <= entered[-1]:
            steps[max((number for number in folder.kept_models() if number < first), default=0)] = aim
    for number, aim in steps.items():
        yield f"To the last kept model before {aim}:\n  fssl rollback {run} --to {number}"
    repaired, new_run = (shlex.quote(f"{folder.path}-repaired{suffix}") for suffix in (".safetensors", ""))
    yield (
        f"Or keep what has been learnt, and repair the newest model:\n  fssl repair {run} --out {repaired}\n"
        "Then start a new run from it. Under a timm: encoder, that selects the gentle defaults for published weights.\n"
        f"  --initial-weights {repaired} --run-dir {new_run} {without_it}"
    )


def _ranges(numbers: Sequence[int]) -> str:
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _picture(folder: RunFolder, number: int, client: str) -> Path:
    clean = Image.fromarray(read_weights(folder.inspection)["images"][0].permute(1, 2, 0).numpy()).convert("RGBA")
    with Image.open(folder.evidence(number, client)) as mark:
        marked = Image.alpha_composite(clean, mark.convert("RGBA").resize(clean.size))
    sheet = Image.new("RGB", (2 * PICTURE_SIDE + GAP, PICTURE_SIDE), "grey")
    for place, picture in enumerate((clean, marked)):
        sheet.paste(picture.resize((PICTURE_SIDE,) * 2, Image.Resampling.NEAREST), (place * (PICTURE_SIDE + GAP), 0))
    path = folder.path / "explained" / f"{client}.png"
    path.parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
    sheet.save(content := io.BytesIO(), "PNG")
    write_atomically(path, content.getvalue(), PRIVATE_FILE)
    return path
