"""timm's architectures, and weights as other programs have saved them. Nothing is downloaded."""

import argparse
from pathlib import Path

import huggingface_hub
import pytest
import timm
import torch

from fssl_common.data.images import Examples
from fssl_common.errors import DataError, SettingsError
from fssl_common.models.files import load_into, read_plan
from fssl_common.models.network import build_network
from fssl_common.models.weights import prefixed, serialize
from fssl_common.runtime import devices
from fssl_common.settings.plan import ModelSettings
from fssl_common.tasks import task_of
from fssl_lab.experiment.settings import load_experiment
from fssl_server.settings import server_settings
from fssl_server.storage.startup import first_model
from tests.support.parties import fssl
from tests.support.rounds import CPU, images, perturbed, same_weights
from tests.support.runs import run_here

PUBLISHED = timm.create_model("test_resnet").state_dict()
ENCODER = {name: tensor for name, tensor in PUBLISHED.items() if not name.startswith("fc.")}


def loaded(path, encoder="timm:test_resnet", size=32):
    network = build_network(ModelSettings(encoder=encoder, image_size=size))
    load_into(network, path)
    return network.encoder.state_dict()


@pytest.mark.parametrize(
    "checkpoint",
    [
        PUBLISHED,
        prefixed("module.", PUBLISHED),
        prefixed("encoder.", PUBLISHED),
        prefixed("backbone.", ENCODER) | {"projection_head.0.weight": torch.ones(2)},
        {"epoch": 3, "args": argparse.Namespace(lr=1), "state_dict": prefixed("module.backbone.", PUBLISHED)},
        {"model": prefixed("encoder_k.", perturbed(PUBLISHED, 0)) | prefixed("encoder_q.", PUBLISHED)},
    ],
)
def test_prefixes_a_left_over_classifier_and_pth_files(tmp_path, checkpoint):
    torch.save(checkpoint, tmp_path / "checkpoint.pth")
    assert same_weights(loaded(tmp_path / "checkpoint.pth"), ENCODER)


class Trap:
    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pth_file_runs_no_code(tmp_path):
    (trap := Trap()).path = tmp_path / "sprung"
    torch.save(PUBLISHED | {"trap": trap}, tmp_path / "checkpoint.pth")
    with pytest.raises(DataError, match="objects beside its tensors"):
        loaded(tmp_path / "checkpoint.pth")
    assert not trap.path.exists()


def test_all_that_is_wrong_is_named_at_once(tmp_path):
    wrong = {name: t for name, t in ENCODER.items() if name != "bn1.bias"} | {
        "bn1.weight": torch.ones(1),
        "layer9.x": torch.ones(1),
    }
    (tmp_path / "wrong").write_bytes(serialize(prefixed("module.", wrong)))
    with pytest.raises(
        DataError, match=r"missing, such as 'bn1.bias'.*unknown, such as 'layer9.x'.*'bn1.weight' has shape"
    ):
        loaded(tmp_path / "wrong")
    (tmp_path / "two").write_bytes(serialize(prefixed("left.", ENCODER) | prefixed("right.", ENCODER)))
    with pytest.raises(DataError, match="several such encoders"):
        loaded(tmp_path / "two")


def test_a_vit_takes_the_position_embedding_of_another_size_as_timm_does(tmp_path):
    (tmp_path / "vit.safetensors").write_bytes(serialize(timm.create_model("test_vit").state_dict()))
    overlay = {"file": str(tmp_path / "vit.safetensors")}
    theirs = timm.create_model("test_vit", True, pretrained_cfg_overlay=overlay, num_classes=0, img_size=48)
    assert same_weights(loaded(tmp_path / "vit.safetensors", "timm:test_vit", 48), theirs.state_dict())
    with pytest.raises(SettingsError, match="a multiple of 16"):
        build_network(ModelSettings(encoder="timm:test_vit", image_size=40))


@pytest.mark.parametrize("name", ["hf-hub:timm/resnet18.a1_in1k", "local-dir:/tmp", "resnet19", "resnet18.nobodys"])
def test_only_a_bare_architecture_is_taken(name):
    with pytest.raises(SettingsError, match=r"Unknown timm architecture|knows no weights"):
        build_network(ModelSettings(encoder=f"timm:{name}"))


def test_published_weights_bring_their_architecture_preprocessing_and_a_gentle_recipe():
    vit = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    settings = server_settings({"initial_weights": vit, "training": {"epochs": 3}})
    assert (settings.model.encoder, settings.model.image_size) == ("timm:vit_tiny_patch16_224", 224)
    assert settings.model.mean == (0.5,) * 3 and task_of(settings.plan).augmentation.flip == 0
    assert (settings.training.epochs, settings.training.learning_rate) == (3, 1e-4)
    experiment = load_experiment("cpu", {"initial_weights": vit, "task": "byol"})
    assert experiment.pretraining.training.learning_rate == 1e-4 and experiment.task.own.keys() == {"augmentation"}
    assert load_experiment("adapt").model.image_size == 64
    assert server_settings({"model": {"encoder": "timm:resnet18"}}).training.learning_rate > 1e-3


@pytest.mark.parametrize("given", [{}, {"learning_rate": 0.003}])
def test_the_rate_follows_the_size_of_published_weights_unless_one_is_given(given):
    values = {"initial_weights": "timm/test_resnet.r160_in1k", "model": {"image_size": 32}}
    task = task_of(server_settings(values | {"training": given | {"warmup_steps": 1}}).plan)

    def first_step(scale):
        network = task.make_network(CPU)
        for tensor in network.encoder.parameters():
            tensor.data = tensor.sign() * scale if tensor.ndim > 1 else torch.ones_like(tensor)
        before = network.encoder.conv1[0].weight.detach().clone()
        task.train(
            network, Examples(images(4).repeat(1, 1, 2, 2), torch.zeros(4)), devices.generator(CPU, 0), round_number=2
        )
        return float((network.encoder.conv1[0].weight.detach() - before).abs().max())

    assert [first_step(0.05), first_step(0.2)] == pytest.approx([0.003, 0.003] if given else [2e-5, 8e-5], rel=0.02)


def test_a_tag_without_weights_does_not_train_random_ones():
    with pytest.raises(SettingsError, match=r"initial_weights=timm/test_resnet\.r160_in1k"):
        first_model(server_settings({"model": {"encoder": "timm:test_resnet.r160_in1k"}}))


def test_only_the_server_fetches_weights_and_never_for_a_mistyped_file(tmp_path, monkeypatch):
    def download(name, file):
        asked.append(name)
        (tmp_path / file).write_bytes(serialize(PUBLISHED))
        return str(tmp_path / file)

    asked, name = [], "timm/test_resnet.r160_in1k"
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    folder = run_here(tmp_path / "run", 1, initial_weights=name)
    assert same_weights(loaded(folder.model(0)), ENCODER) and set(asked) == {name}
    assert read_plan(folder.newest_model).model.encoder == "timm:test_resnet"
    with pytest.raises(FileNotFoundError):
        run_here(tmp_path / "other", 1, initial_weights="weights/mine.safetensors")
    assert set(asked) == {name}
    flags = ["--data", "digits", "--classifier", "knn", "--json", "--set", "model.image_size=16"]
    by_file = fssl("evaluate", tmp_path / "model.safetensors", *flags, "--set", "model.encoder=timm:test_resnet")
    assert fssl("evaluate", name, *flags) == by_file


@pytest.mark.parametrize("name", ["runs/sever", "out/enc.safetensor", "denied.pth", "absent.pth"])
def test_a_mistyped_path_or_a_failed_download_is_named_and_asks_no_hub(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: pytest.fail("The hub was asked."))
    Path("denied.pth").write_text("access denied")
    assert name in fssl("evaluate", name, "--data", "digits", "--set", "model.encoder=lenet", code=3)


def test_a_file_of_fssls_own_keeps_its_preprocessing(tmp_path):
    own = {"model.encoder": "timm:test_resnet", "model.mean": [0.1, 0.2, 0.3], "model.image_size": 32}
    file = run_here(tmp_path / "run", 1, **own).newest_model
    model = server_settings({"initial_weights": str(file), "model": {"encoder": "timm:test_resnet"}}).model
    assert (model.mean, model.image_size) == ((0.1, 0.2, 0.3), 32)
    assert "knn" in fssl("evaluate", file, "--data", "digits", "--classifier", "knn", "--set", "model.window=[0,9]")
