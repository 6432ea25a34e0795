"""A finished encoder in the formats of timm, torchvision and ONNX."""

import copy
import io
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import nn

from fssl_common import registry
from fssl_common.errors import SettingsError
from fssl_common.models.files import describe_model
from fssl_common.models.network import Network
from fssl_common.models.weights import layout_mismatch, serialize
from fssl_common.runtime.files import PRIVATE_FILE, PRIVATE_FOLDER, write_atomically, write_json
from fssl_common.settings.plan import Plan


def export(network: Network, form: str, out: Path) -> str:
    """Returns how to load it."""
    if out.exists():
        raise SettingsError(f"{out} exists already. Give a new --out.")
    out.parent.mkdir(parents=True, exist_ok=True)
    return {"timm": _to_timm, "torchvision": _to_torchvision, "onnx": _to_onnx}[form](network, out)


def _architecture(network: Network) -> str:
    return network.settings.encoder.removeprefix(registry.TIMM).removesuffix("-standard").partition(".")[0]


def _preprocessing(network: Network) -> str:
    settings = network.settings
    return f"# Resize to {settings.image_size} pixels, and normalize with mean={settings.mean}, std={settings.std}."


def _check_same(network: Network, theirs: nn.Module | None, library: str) -> None:
    """An architecture of the same name may still compute something else."""
    weights, side = network.encoder.state_dict(), network.settings.image_size
    if theirs is not None and not layout_mismatch(theirs.state_dict(), weights):
        theirs.load_state_dict(weights)
        twin, images = copy.deepcopy(network), torch.rand(2, 3, side, side, generator=torch.Generator())
        twin.encoder = theirs
        if torch.allclose(twin.embed(images), network.embed(images), rtol=1e-3, atol=1e-4):
            return
    raise SettingsError(f"{library} has no architecture like {network.settings.encoder}. Use --format onnx.")


def _to_timm(network: Network, out: Path) -> str:
    import timm

    from fssl_common.models.encoders.timm_models import size_arguments, timm_encoder

    name, settings = _architecture(network), network.settings
    _check_same(network, timm_encoder(name)(settings.image_size) if timm.is_model(name) else None, "timm")
    preprocessing = {"mean": settings.mean, "std": settings.std, "input_size": [3, *[settings.image_size] * 2]}
    resizing = {"interpolation": "bicubic", "crop_pct": 1, "crop_mode": "squash"}
    config = {
        "architecture": name,
        "num_classes": 0,
        "model_args": size_arguments(name, settings.image_size),
        "pretrained_cfg": preprocessing | resizing | {"num_classes": 0},
    }
    description = describe_model(Plan(model=settings))
    out.mkdir(PRIVATE_FOLDER)
    write_atomically(out / "model.safetensors", serialize(network.encoder.state_dict(), description))
    write_json(out / "config.json", config)
    return f"timm.create_model({f'local-dir:{out}'!r}, pretrained=True).eval()\n{_preprocessing(network)}"


def _to_torchvision(network: Network, out: Path) -> str:
    from torchvision import models

    name = _architecture(network)
    theirs = models.get_model(name) if name in models.list_models(models) else None
    classifier = "fc" if hasattr(theirs, "fc") else "classifier"
    if theirs is not None:
        setattr(theirs, classifier, nn.Identity())
    _check_same(network, theirs, "torchvision")
    assert theirs is not None
    torch.save(theirs.state_dict(), pickled := io.BytesIO())
    as_safetensors = out.suffix == ".safetensors"
    write_atomically(out, serialize(theirs.state_dict()) if as_safetensors else pickled.getvalue(), PRIVATE_FILE)
    return (
        f"model = torchvision.models.{name}().eval()\nmodel.{classifier} = torch.nn.Identity()\n"
        f"model.load_state_dict({'safetensors.torch.load_file' if as_safetensors else 'torch.load'}({str(out)!r}))\n"
        + _preprocessing(network)
    )


def _to_onnx(network: Network, out: Path) -> str:
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise SettingsError("ONNX needs the onnx extra. In fssl's source folder: pip install '.[onnx]'")
    side = network.settings.image_size
    network = copy.deepcopy(network).to(memory_format=torch.contiguous_format)
    network.layout = torch.contiguous_format
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:
            program = torch.onnx.export(
                network,
                (torch.rand(2, 3, side, side),),
                input_names=["images"],
                output_names=["embeddings"],
                dynamic_shapes=[{0: torch.export.Dim("batch")}],
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise SettingsError(f"PyTorch cannot export this encoder to ONNX: {error.__cause__!r:.300}") from error
    assert program is not None
    write_atomically(out, program.model_proto.SerializeToString(), PRIVATE_FILE)
    return (
        f'onnxruntime.InferenceSession({str(out)!r}).run(None, {{"images": images}})\n'
        f"# The images are float32 RGB from 0 to 1, as (N, 3, {side}, {side}). The model normalizes them."
    )
