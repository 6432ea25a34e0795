"""Running a defense offline, on a recorded round or on a folder of uploads."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import BaseModel

from fssl_common.data.images import UNLABELLED, Examples
from fssl_common.errors import DataError, RunFolderError, SettingsError
from fssl_common.models.weights import Weights, layout_mismatch, read_description, read_weights
from fssl_common.runtime import devices
from fssl_common.runtime.files import write_atomically
from fssl_common.settings.layers import Tree, merge
from fssl_common.tasks import task_of
from fssl_server.admission.checks import Admission
from fssl_server.admission.refusals import Refusal
from fssl_server.defenses.aggregator import Aggregator
from fssl_server.defenses.base import make_defense
from fssl_server.rounds.own_images import inspection_examples
from fssl_server.settings import ServerSettings, server_settings
from fssl_server.storage.records import RefusalRecord, VerdictRecord
from fssl_server.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


class Audit(BaseModel):
    defense: str
    round: int
    model_kept: str | None
    verdicts: list[VerdictRecord]
    refusals: list[RefusalRecord]


@dataclass(frozen=True)
class Case:
    settings: ServerSettings
    number: int
    model: Path
    uploads: Path
    samples: dict[str, int]
    examples: Examples
    secret: str
    state: Weights


def recorded_case(folder: RunFolder, number: int | None, given: Tree) -> Case:
    """With the run's own settings, images and secret, its own defense gives the run's verdicts again."""
    saved, records = folder.read_header()["settings"], folder.records()
    recorded = [record.round for record in records if folder.recording(record.round).exists()]
    if not recorded:
        raise RunFolderError(f"{folder.path} has no recorded round. Run it with --set record_uploads=true.")
    number = recorded[-1] if number is None else number
    if number not in recorded:
        raise RunFolderError(f"Round {number} is not recorded. The recorded ones are {recorded[0]} to {recorded[-1]}.")
    kept = read_weights(folder.inspection)
    examples = Examples(kept["images"], kept.get("labels", torch.full((len(kept["images"]),), UNLABELLED)))
    own = {"inspection": {"data": str(folder.inspection), "images": len(examples)}}
    settings, secret = server_settings(merge(saved, own, given)), (folder.path / "secret").read_text().strip()
    if settings.inspection.data != str(folder.inspection):
        examples = inspection_examples(settings.inspection, settings.plan, secret)
    elif settings.inspection.images > len(examples):
        raise SettingsError(f"The run has {len(examples)} inspection images. For more, give --inspection-data.")
    earlier = folder.state(number - 1)
    continued = earlier.exists() and records[number - 2].defense == settings.defense.name
    return Case(
        settings=settings,
        number=number,
        model=folder.recording(number) / "global.safetensors",
        uploads=folder.recording(number) / "uploads",
        samples={verdict.client: verdict.samples for verdict in records[number - 1].verdicts},
        examples=examples[: settings.inspection.images],
        secret=secret,
        state=read_weights(earlier) if continued else {},
    )


def loose_case(model: Path, uploads: Path, given: Tree) -> Case:
    description = read_description(model)
    if "data" not in given.get("inspection", {}):
        raise SettingsError("Give the defense some images: --inspection-data PATH|NAME|noise.")
    settings = server_settings(merge({key: description[key] for key in ("model", "task")}, given))
    secret = settings.secret or "offline"
    return Case(
        settings,
        1,
        model,
        uploads,
        {},
        inspection_examples(settings.inspection, settings.plan, secret),
        secret,
        {},
    )


def audit(case: Case, evidence: Path | None) -> Audit:
    """`evidence` is a folder for the defense's pictures."""
    settings = case.settings
    task, device = task_of(settings.plan), devices.pick_device(settings.device, settings.threads)
    defense = make_defense(settings.defense)
    defense.restore(case.state)
    aggregator = Aggregator(settings, defense, task, case.examples.images, device, case.secret, case.examples.labels)
    base = read_weights(case.model)
    if problem := layout_mismatch(aggregator.network.state_dict(), base):
        raise DataError(f"{case.model} is not a whole global model, with its head: {problem}.")
    admission = Admission(aggregator.network, case.examples.images, settings.bounds, case.model.read_bytes())
    uploads, refusals = [], []
    for path in sorted(case.uploads.glob("*.safetensors")):
        if path.name.startswith(".") or path.samefile(case.model):
            continue
        try:
            uploads.append(admission.read(path.stem, case.samples.get(path.stem, 1), path, base))
        except Refusal as refusal:
            refusals.append(RefusalRecord(client=path.stem, reason=refusal.reason))
    if len(uploads) < defense.min_uploads():
        headline = f"{settings.defense.name} needs {defense.min_uploads()} uploads; {case.uploads} has {len(uploads)}."
        raise DataError("\n".join([headline, *(f"Refused {r.client}: {r.reason}." for r in refusals)]))
    aggregate = aggregator.aggregate(case.number, base, uploads)
    if evidence:
        evidence.mkdir(parents=True, exist_ok=True)
        for client, picture in aggregate.evidence.items():
            write_atomically(evidence / f"{client}.png", picture)
        if not aggregate.evidence:
            log.warning("%s gave no pictures, so none were saved in %s.", settings.defense.name, evidence)
    if case.number > 1 and defense.state() and not case.state:
        log.warning("%s remembers earlier rounds, but here it starts with no memory.", settings.defense.name)
    return Audit(
        defense=settings.defense.name,
        round=case.number,
        model_kept=aggregate.model_kept,
        verdicts=aggregate.verdicts,
        refusals=refusals,
    )
