"""Running a defense offline, on a recorded round or on a folder of uploads."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch
from pydantic import BaseModel

from fssl_common import registry
from fssl_common.data.images import UNLABELLED, Examples
from fssl_common.errors import DataError, RunFolderError, SettingsError
from fssl_common.models.checkpoints import read_checkpoint
from fssl_common.models.files import load_into, model_settings, read_plan
from fssl_common.models.weights import Weights, layout_mismatch, read_weights, serialize, under
from fssl_common.runtime import devices
from fssl_common.runtime.files import PRIVATE_FILE, PRIVATE_FOLDER, write_atomically
from fssl_common.settings.hub import MODEL_SUFFIXES
from fssl_common.settings.layers import Tree, merge
from fssl_common.settings.plan import foreign_plan
from fssl_common.tasks import task_of
from fssl_server.admission.checks import Admission
from fssl_server.admission.refusals import Refusal
from fssl_server.defenses.aggregator import Aggregator
from fssl_server.defenses.base import make_defense
from fssl_server.defenses.pipeline import RULE
from fssl_server.defenses.round import Inspector, Upload
from fssl_server.rounds.own_images import inspection_examples, make_inspector
from fssl_server.settings import ServerSettings, server_settings
from fssl_server.storage import migration
from fssl_server.storage.records import RefusalRecord, VerdictRecord
from fssl_server.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


class Findings(BaseModel):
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
    state: Weights = field(default_factory=dict)
    same_rule: bool = False
    """Whether the rule that left this state is the one to run."""


def recorded_case(folder: RunFolder, number: int | None, given: Tree) -> Case:
    """With the run's own settings, images and secret, its own defense gives the run's verdicts again."""
    saved, records = folder.read_header()["settings"], folder.records()
    if saved is None:
        raise RunFolderError(f"{folder.header} has lost its settings. Starting the server once records them again.")
    foreign_plan({key: saved[key] for key in ("model", "task")})
    saved["defense"]["name"] = registry.bare(saved["defense"]["name"])  # A folder must not make us run a file.
    recorded = [record.round for record in records if folder.recording(record.round).exists()]
    if not recorded:
        raise RunFolderError(f"{folder.path} has no recorded round. Run it with --set record_uploads=true.")
    number = recorded[-1] if number is None else number
    if number not in recorded:
        raise RunFolderError(f"Round {number} is not recorded. The recorded ones are {recorded[0]} to {recorded[-1]}.")
    kept = read_weights(folder.inspection)
    examples = Examples(kept["images"], kept.get("labels", torch.full((len(kept["images"]),), UNLABELLED)))
    own = {"inspection": {"data": str(folder.inspection), "images": len(examples)}}
    settings, secret = server_settings(merge(saved, own, given)), folder.read_secret()
    if settings.inspection.data != str(folder.inspection):
        examples = inspection_examples(settings.inspection, task_of(settings.plan), secret)
    elif settings.inspection.images > len(examples):
        raise SettingsError(f"The run has {len(examples)} inspection images. For more, give --inspection-data.")
    earlier = records[number - 2] if number > 1 and folder.state(number - 1).exists() else None
    return Case(
        settings=settings,
        number=number,
        model=folder.recording(number) / "global.safetensors",
        uploads=folder.recording(number) / "uploads",
        samples={verdict.client: verdict.samples for verdict in records[number - 1].verdicts},
        examples=examples[: settings.inspection.images],
        secret=secret,
        state=folder.read_state(earlier) if earlier else {},
        same_rule=earlier is not None and earlier.defense == registry.bare(settings.defense.name),
    )


def loose_case(model: Path, uploads: Path, given: Tree) -> Case:
    try:
        described = migration.settings(read_plan(model).model_dump(include={"model", "task"}))
    except DataError:
        described = {"model": model_settings(model, given.get("model", {})).model_dump()}
    if "data" not in given.get("inspection", {}):
        raise SettingsError("Give the defense some images: --inspection-data PATH|NAME|noise.")
    settings = server_settings(merge(described, given))
    secret = settings.secret or "offline"
    examples = inspection_examples(settings.inspection, task_of(settings.plan), secret)
    return Case(settings, 1, model, uploads, {}, examples, secret)


def _read(case: Case, inspector: Inspector) -> tuple[Weights, list[Upload], list[RefusalRecord]]:
    """Files in the server's own layout meet the server's own checks. Any others are first read as checkpoints."""
    network, first = inspector.network, inspector.network.snapshot()

    def converted(path: Path) -> Weights:
        network.load_state_dict(first)
        load_into(network, path)
        return network.snapshot()

    as_saved = read_checkpoint(case.model)
    native = not layout_mismatch(first, as_saved)
    base = as_saved if native else converted(case.model)
    admission = Admission(inspector, case.settings.bounds, serialize(base))
    paths = [
        path for path in case.uploads.glob("[!.]*") if path.suffix in MODEL_SUFFIXES and not path.samefile(case.model)
    ]
    if twice := [stem for stem, count in Counter(path.stem for path in paths).items() if count > 1]:
        raise DataError(f"{case.uploads} has several files of the client {twice[0]}.")
    uploads, refusals = [], []
    for path in sorted(paths):
        client, samples = path.stem, case.samples.get(path.stem, 1)
        try:
            if native and path.suffix == ".safetensors":
                uploads.append(admission.read(client, samples, path, base))
            else:
                uploads.append(admission.check(client, samples, converted(path), base))
        except (Refusal, DataError) as error:
            refusals.append(RefusalRecord(client=client, reason=getattr(error, "reason", str(error).rstrip("."))))
    return base, uploads, refusals


def inspect_case(case: Case, evidence: Path | None) -> Findings:
    """`evidence` is a folder for the defense's pictures."""
    settings = case.settings
    task, device = task_of(settings.plan), devices.pick_device(settings.device, settings.threads)
    defense, inspector = make_defense(settings.defense), make_inspector(task, case.examples, device, case.secret)
    aggregator = Aggregator(settings, defense, inspector)
    aggregator.restore(case.state, case.same_rule)
    base, uploads, refusals = _read(case, inspector)
    if len(uploads) < defense.min_uploads():
        headline = f"{settings.defense.name} needs {defense.min_uploads()} uploads; {case.uploads} has {len(uploads)}."
        raise DataError("\n".join([headline, *(f"Refused {r.client}: {r.reason}." for r in refusals)]))
    aggregate = aggregator.aggregate(case.number, base, uploads)
    if evidence:
        evidence.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        for client, picture in aggregate.evidence.items():
            write_atomically(evidence / f"{client}.png", picture, PRIVATE_FILE)
        if not aggregate.evidence:
            log.warning("%s gave no pictures, so none were saved in %s.", settings.defense.name, evidence)
    if case.number > 1 and under(RULE, aggregator.state()) and not case.same_rule:
        log.warning("%s remembers earlier rounds, but here it starts with no memory.", settings.defense.name)
    return Findings(
        defense=settings.defense.name,
        round=case.number,
        model_kept=aggregate.model_kept,
        verdicts=aggregate.verdicts,
        refusals=refusals,
    )
