"""Starting a run in its folder, or checking that the one there is the same run."""

import copy
import logging
from datetime import UTC, datetime

import safetensors.torch
import torch

from fssl_common import registry
from fssl_common.errors import DataError, RunFolderError, SettingsError
from fssl_common.models.checkpoints import weights_file
from fssl_common.models.files import describe_model, read_plan
from fssl_common.models.weights import layout_mismatch, read_weights, serialize
from fssl_common.runtime import devices
from fssl_common.runtime.files import PRIVATE_FILE, write_atomically, write_json
from fssl_common.runtime.seeds import derive_seed
from fssl_common.settings.base import validate
from fssl_common.settings.definition import Definition, define, recorded
from fssl_common.settings.hub import HUB_OWNER
from fssl_common.settings.layers import Tree, merge
from fssl_common.tasks import task_of
from fssl_common.wire.chunks import sha256
from fssl_server.admission.checks import output_problem
from fssl_server.defenses import finished
from fssl_server.defenses.round import Inspector
from fssl_server.settings import ServerSettings
from fssl_server.storage.run_folder import Damage, RunFolder

log = logging.getLogger(__name__)

_SHAPES_THE_MODEL = ("model.", "task.name", "task.classes", "initial_weights_sha256")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def first_model(settings: ServerSettings) -> bytes:
    task = task_of(settings.plan)
    network = task.make_network(torch.device("cpu"))
    if settings.initial_weights:
        task.start_from(network, settings.initial_weights)
    elif (name := settings.model.encoder).startswith(registry.TIMM) and "." in name:
        hub_name = HUB_OWNER + name.removeprefix(registry.TIMM)
        raise SettingsError(f"model.encoder loads no weights. To start from these, set initial_weights={hub_name}.")
    elif settings.model.lora:
        log.warning("Without initial_weights, LoRA adapts an encoder that is random and stays so.")
    return serialize(network.state_dict(), describe_model(settings.plan))


def secret_of(folder: RunFolder, settings: ServerSettings) -> str:
    """A new one is saved at once, so that starting again is no second chance for weights that failed their check."""
    return settings.secret or (folder.read_secret() if folder.header.exists() else folder.token(folder.secret.name))


def start_or_resume(folder: RunFolder, settings: ServerSettings, inspector: Inspector, change_settings: bool) -> None:
    assert inspector.labels is not None
    contents = {
        "inspection_images_sha256": sha256(serialize({"images": inspector.images})),
        "initial_weights_sha256": settings.initial_weights
        and sha256(weights_file(settings.initial_weights).read_bytes()),
        "secret_sha256": sha256(inspector.secret.encode()),
    }
    device = inspector.network.device
    definition = define(settings, contents, device.type)
    stated = settings.model_dump(mode="json", exclude=set(settings.incidental))
    stated["defense"]["name"] = registry.bare(settings.defense.name)
    described = {"settings": stated, "contents": contents, "resolved": definition.resolved}
    header = _continued(folder, definition, inspector, contents, change_settings) if folder.header.exists() else None
    model = b"" if header else _checked_first_model(settings, inspector)
    noise = torch.tensor(settings.inspection.data == "noise")
    inspection = serialize({"images": inspector.images, "labels": inspector.labels, "noise": noise})
    write_atomically(folder.inspection, inspection, PRIVATE_FILE)
    write_atomically(folder.secret, inspector.secret.encode(), PRIVATE_FILE)
    if header:
        write_json(folder.header, header | described)
    else:
        folder.create({"created": now(), "hardware": devices.hardware(device), **described, "changes": []}, model)


def _checked_first_model(settings: ServerSettings, inspector: Inspector) -> bytes:
    """Admission would refuse every honest client that trained from weights like these."""
    model = first_model(settings)
    if settings.initial_weights and (
        problem := output_problem(inspector.network, safetensors.torch.load(model), inspector.images)
    ):
        raise DataError(f"{settings.initial_weights} cannot be used: {problem}.")
    return _vetted(model, settings, inspector) if settings.initial_check else model


def _vetted(model: bytes, settings: ServerSettings, inspector: Inspector) -> bytes:
    network, seed = copy.deepcopy(inspector.network), derive_seed(inspector.secret, "initial check")
    network.load_state_dict(safetensors.torch.load(model))
    if settings.initial_check == "repair":
        repaired = finished.repair(network.requires_grad_(), inspector.images, seed)
        result, model = repaired.after, serialize(repaired.network.state_dict(), describe_model(settings.plan))
    else:
        result = finished.scan(network, inspector.images, seed)
    if result.suspect:
        remedy = "Start from other weights" + ", or set initial_check=repair" * (settings.initial_check == "scan")
        raise DataError(f"{settings.initial_weights} fails its check. {result} {remedy}.")
    log.info("The initial weights are checked. %s", result)
    return model


def with_defense_of_the_run(settings: ServerSettings, folder: RunFolder) -> ServerSettings:
    saved = folder.read_header()["settings"] if folder.header.exists() else None
    return settings.model_copy(update={"defense": settings.defense.for_run_under(saved and saved["defense"]["name"])})


def _continued(
    folder: RunFolder, definition: Definition, inspector: Inspector, contents: Tree, change_settings: bool
) -> Tree:
    """The header, with a note of whatever differs from the run so far."""
    header, saved = folder.read_header(), saved_settings(folder)
    folder.recover()
    chosen, unchosen = list[str](), ["the settings until here were lost"]
    if saved:
        old = recorded(saved, contents | header["contents"], header["resolved"])
        chosen, unchosen = definition.changes_since(old)
    else:
        then, given = dict(read_plan(folder.newest_model).model), dict(inspector.network.settings)
        chosen = [f"model.{key}: {then[key]}, and now {value}" for key, value in given.items() if then[key] != value]
    other_shape = layout_mismatch(inspector.network.state_dict(), read_weights(folder.newest_model))
    fixed = other_shape or any(change.startswith(_SHAPES_THE_MODEL) for change in chosen)
    if fixed or (chosen and not change_settings):
        way_out = "" if fixed else ", or continue it under the new ones with --change-settings"
        raise RunFolderError(
            f"{folder.path} holds a run with other settings:\n  "
            + "\n  ".join(chosen or [*unchosen, f"in its model, {other_shape}"])
            + f"\nGive the same settings, or another --run-dir{way_out}."
        )
    if chosen:
        log.warning("Continuing under changed settings: %s.", "; ".join(chosen))
    if unchosen:
        log.warning("From here on, this run's algorithm is not quite what it was: %s.", "; ".join(unchosen))
    note = {"time": now(), "after_round": len(folder.records()), "changed": chosen + unchosen}
    return header | {"changes": [*header["changes"], note]} if chosen or unchosen else header


def models_to_keep(folder: RunFolder, settings: ServerSettings) -> int | None:
    """The last value given. A resume that leaves the setting out must not delete what the run was keeping."""
    header = folder.read_header()
    if "keep_models" in header and "keep_models" not in settings.model_fields_set:
        kept: int | None = header["keep_models"]
        return kept
    write_json(folder.header, header | {"keep_models": settings.keep_models})
    return settings.keep_models


def saved_settings(folder: RunFolder) -> ServerSettings | None:
    """Through the model, so that a setting added in a later release takes its default. None where they were lost."""
    if (saved := folder.read_header()["settings"]) is None:
        return None
    try:
        return validate(ServerSettings, merge(saved, {"inspection": {"data": str(folder.inspection)}}))
    except SettingsError as error:
        raise Damage(folder.path, f"{folder.header} is damaged: {error}") from error
