"""Starting a run in its folder, or checking that the one there is the same run."""

import logging
from datetime import UTC, datetime
from typing import Any

import torch

from fssl_common.data.images import Examples
from fssl_common.errors import RunFolderError
from fssl_common.models.files import describe_model
from fssl_common.models.weights import serialize
from fssl_common.runtime import devices
from fssl_common.runtime.files import write_atomically, write_json
from fssl_common.runtime.seeds import derive_seed
from fssl_common.settings.base import validate
from fssl_common.settings.layers import differences
from fssl_common.tasks import task_of
from fssl_common.wire.chunks import sha256
from fssl_server.settings import ServerSettings
from fssl_server.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

_SHAPES_THE_MODEL = (
    "model.",
    "task.name",
    "task.classes",
    "task.head_width",
    "task.projection_size",
    "initial_weights_sha256",
)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def first_model(settings: ServerSettings) -> bytes:
    with torch.random.fork_rng(devices=[]):  # Layers draw their first weights from the global generator.
        torch.default_generator.manual_seed(derive_seed(settings.seed, "first model"))
        task = task_of(settings.plan)
        network = task.make_network(torch.device("cpu"))
        if settings.initial_weights:
            task.start_from(network, settings.initial_weights)
    return serialize(network.state_dict(), describe_model(settings.plan))


def start_or_resume(
    folder: RunFolder, settings: ServerSettings, examples: Examples, secret: str, change_settings: bool
) -> None:
    inspection = serialize({"images": examples.images, "labels": examples.labels})
    contents = {
        "inspection_images_sha256": sha256(serialize({"images": examples.images})),
        "initial_weights_sha256": settings.initial_weights and sha256(settings.initial_weights.read_bytes()),
        "secret_sha256": sha256(secret.encode()),
    }
    described = {"settings": settings.defining(), "contents": contents}
    if not folder.header.exists():
        model = first_model(settings)
        write_atomically(folder.inspection, inspection, 0o600)
        hardware = devices.hardware(devices.pick_device(settings.device))
        folder.create({"created": now(), "hardware": hardware, **described, "changes": []}, model)
        return
    header = folder.read_header()
    changes = differences(saved_settings(header).defining() | header["contents"], settings.defining() | contents)
    if not changes:
        return
    fixed = [change for change in changes if change.startswith(_SHAPES_THE_MODEL)]
    if fixed or not change_settings:
        way_out = "" if fixed else ", or continue it under the new ones with --change-settings"
        raise RunFolderError(
            f"{folder.path} holds a run with other settings:\n  "
            + "\n  ".join(changes)
            + f"\nGive the same settings, or another --run-dir{way_out}."
        )
    log.warning("Continuing under changed settings: %s.", "; ".join(changes))
    history = [*header["changes"], {"time": now(), "after_round": len(folder.records()), "changed": changes}]
    write_atomically(folder.inspection, inspection, 0o600)
    write_json(folder.header, header | described | {"changes": history})


def models_to_keep(folder: RunFolder, settings: ServerSettings) -> int | None:
    """The last value given. A resume that leaves the setting out must not delete what the run was keeping."""
    header = folder.read_header()
    if "keep_models" in header and "keep_models" not in settings.model_fields_set:
        kept: int | None = header["keep_models"]
        return kept
    write_json(folder.header, header | {"keep_models": settings.keep_models})
    return settings.keep_models


def saved_settings(header: dict[str, Any]) -> ServerSettings:
    """Through the model, so that a setting added in a later release takes its default."""
    return validate(ServerSettings, header["settings"] | {"inspection": {"data": "inspection.safetensors"}})
