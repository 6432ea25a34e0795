"""What `fssl export` prints is run as it stands, and must give fssl's own embeddings."""

import onnxruntime
import pytest
import safetensors.torch
import timm
import torch
import torchvision

from fssl_common.models.files import save_encoder
from fssl_common.settings.plan import Plan
from fssl_server.settings import server_settings
from fssl_server.storage.startup import first_model
from tests.support.parties import fssl
from tests.support.rounds import fresh_network

IMAGES = torch.rand(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def saved(path, encoder):
    plan = Plan(model={"encoder": encoder, "image_size": 32, "mean": (0.1, 0.2, 0.3)})
    network = fresh_network(plan)
    network.train()(IMAGES)  # So that the statistics are its own.
    save_encoder(path, network.state_dict(), plan)
    return network


@pytest.mark.parametrize("encoder", ["timm:test_vit", "resnet18-standard"])
def test_timm(tmp_path, encoder):
    network = saved(tmp_path / "model", encoder)
    model = eval(fssl("export", tmp_path / "model", "--format", "timm", "--out", tmp_path / "out"), {"timm": timm})
    config = timm.data.resolve_model_data_config(model)
    assert tuple(config["input_size"]) == (3, 32, 32)
    normalized = torchvision.transforms.Normalize(config["mean"], config["std"])(IMAGES)
    torch.testing.assert_close(model(normalized), network.embed(IMAGES), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("encoder", "file"), [("resnet18-standard", "a.pth"), ("timm:resnet18", "a.safetensors")])
def test_torchvision(tmp_path, encoder, file):
    network, names = (
        saved(tmp_path / "model", encoder),
        {"torch": torch, "torchvision": torchvision, "safetensors": safetensors},
    )
    exec(fssl("export", tmp_path / "model", "--format", "torchvision", "--out", tmp_path / file), names)
    torch.testing.assert_close(
        names["model"]((IMAGES - network.mean) / network.std), network.embed(IMAGES), atol=1e-4, rtol=0
    )


def test_onnx(tmp_path):
    network = saved(tmp_path / "model", "small-cnn")
    printed = fssl("export", tmp_path / "model", "--format", "onnx", "--out", tmp_path / "a.onnx")
    (embeddings,) = eval(printed, {"onnxruntime": onnxruntime, "images": IMAGES.numpy()})
    torch.testing.assert_close(torch.from_numpy(embeddings), network.embed(IMAGES), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("encoder", "form"), [("small-cnn", "timm"), ("resnet18", "torchvision")])
def test_what_would_not_load_or_would_overwrite_is_refused(tmp_path, encoder, form):
    saved(tmp_path / "model", encoder)
    assert "Use --format onnx" in fssl(
        "export", tmp_path / "model", "--format", form, "--out", tmp_path / "out", code=2
    )
    assert "exists already" in fssl(
        "export", tmp_path / "model", "--format", "onnx", "--out", tmp_path / "model", code=2
    )
    assert not (tmp_path / "out").exists()


def test_an_exported_folder_brings_its_architecture_and_preprocessing_to_a_new_run(tmp_path):
    saved(tmp_path / "model", "timm:test_vit")
    assert "mean=(0.1, 0.2, 0.3)" in fssl("export", tmp_path / "model", "--format", "timm", "--out", tmp_path / "out")
    settings = server_settings({"initial_weights": str(tmp_path / "out")})
    model = settings.model
    assert (model.encoder, model.image_size, model.mean) == ("timm:test_vit", 32, (0.1, 0.2, 0.3))
    assert settings.training.relative_learning_rate and first_model(settings)
