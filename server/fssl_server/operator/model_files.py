"""Scanning and repairing a model file, on the user's own pictures."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import Field
from torch import Tensor

from fssl_common import registry
from fssl_common.data.sources import open_data
from fssl_common.errors import DataError, SettingsError
from fssl_common.models.checkpoints import read_checkpoint, weights_file
from fssl_common.models.files import open_encoder, read_plan, save_encoder
from fssl_common.models.network import Network
from fssl_common.models.weights import prefixed, read_weights, under
from fssl_common.runtime import devices
from fssl_common.runtime.files import write_atomically
from fssl_common.runtime.seeds import derive_seed
from fssl_common.settings.base import DeviceName, Settings
from fssl_common.settings.plan import Plan, Precision
from fssl_server.defenses import finished
from fssl_server.storage.run_folder import RunFolder


class Examination(Settings):
    data: str | None = None
    images: int = Field(default=100, ge=finished.MIN_IMAGES, le=10_000)
    seed: int = 0
    model: dict[str, Any] = Field(default_factory=dict)
    plugins: tuple[str, ...] = ()
    device: DeviceName = "auto"
    precision: Precision = "auto"


def scan_file(model: Path, settings: Examination, evidence: Path | None) -> finished.ScanResult:
    if evidence:
        _make_room(evidence, ".png", "--evidence")
    network, images = _opened(model, settings)
    result = finished.scan(network, images, settings.seed)
    if evidence:
        write_atomically(evidence, result.evidence)
    return result


def repair_file(model: Path, settings: Examination, out: Path) -> finished.Repaired:
    _make_room(out, ".safetensors", "--out")
    network, images = _opened(model, settings)
    plan = Plan(model=network.settings)
    with suppress(DataError):  # A classifier of fssl's keeps its classes and its head.
        plan = Plan(model=network.settings, task=read_plan(weights_file(model)).task)
    repaired = finished.repair(network, images, settings.seed)
    save_encoder(out, repaired.network.snapshot() | prefixed("head.", under("head.", read_checkpoint(model))), plan)
    return repaired


def _opened(model: Path, settings: Examination) -> tuple[Network, Tensor]:
    for plugin in settings.plugins:
        registry.add_file(plugin)
    network = open_encoder(model, settings.model)
    if settings.data:
        pictures = open_data(settings.data, network.settings.window).train
        images = pictures.sample(settings.images, derive_seed(settings.seed)).load(network.settings.image_size).images
    else:
        images = _pictures_of(RunFolder(model), network.settings.image_size)[: settings.images]
    device = devices.pick_device(settings.device)
    return network.on(device).use_precision(settings.precision), images.to(device)


def _pictures_of(run: RunFolder, side: int) -> Tensor:
    kept = read_weights(run.inspection) if run.inspection.is_file() else {}
    if kept and kept["images"].shape[-1] == side and not kept.get("noise"):
        return kept["images"]
    raise SettingsError("Give about 100 pictures of the kind that the encoder is used on, as --data PATH.")


def _make_room(file: Path, suffix: str, flag: str) -> None:
    """Ahead of the long work, which a bad path would waste."""
    if file.exists() or file.suffix != suffix:
        raise SettingsError(f"Give a new file whose name ends in {suffix} as {flag}, not {file}.")
    file.parent.mkdir(parents=True, exist_ok=True)
