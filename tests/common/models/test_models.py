import pytest
import torch
import torchvision

from fssl_common import registry
from fssl_common.data.images import Examples
from fssl_common.errors import DataError, SettingsError
from fssl_common.models.files import load_encoder, load_into, save_encoder
from fssl_common.models.network import build_network
from fssl_common.models.weights import serialize
from fssl_common.settings.plan import ModelSettings, Plan, Training
from fssl_common.tasks import task_of
from fssl_server.admission.checks import Admission
from fssl_server.defenses.round import Inspector, Round, Upload
from fssl_server.defenses.rules.eminspector import EmInspector
from fssl_server.settings import Bounds
from tests.support.rounds import PLAN, fresh_network, images


@pytest.mark.parametrize("name", registry.registered("encoder"))
def test_every_encoder_takes_a_training_step_an_admission_and_an_inspection(name, tmp_path):
    side = 32 if any(part in name for part in ("vgg", "densenet", "standard")) else 16
    plan = Plan(model=ModelSettings(encoder=name, image_size=side), training=Training(epochs=1))
    network, task = fresh_network(plan), task_of(plan)
    base, pictures = network.snapshot(), images(2).repeat(1, 1, side // 16, side // 16)
    assert task.train(network, Examples(pictures, torch.zeros(2)), torch.Generator().manual_seed(0)).isfinite()
    (tmp_path / "upload").write_bytes(file := serialize(network.state_dict()))
    inspector = Inspector(network, pictures)
    trained = Admission(inspector, Bounds(), file).read("a", 1, tmp_path / "upload", base).weights
    uploads = [Upload("a", base), Upload("b", base), Upload("c", trained)]
    outcome = EmInspector().aggregate(Round(base, uploads, inspector))
    assert [verdict.accepted for verdict in outcome.verdicts] == [False, False, True]


def test_a_saved_encoder_brings_its_preprocessing(tmp_path):
    plan = PLAN.model_copy(update={"model": ModelSettings(image_size=16, mean=(0.1, 0.2, 0.3))})
    network = fresh_network(plan)
    save_encoder(tmp_path / "encoder", network.state_dict(), plan)
    loaded = load_encoder(tmp_path / "encoder")
    assert loaded.settings == plan.model and not loaded.training
    torch.testing.assert_close(loaded(images() / 255), network.embed(images()))


def test_published_weights_give_the_published_features(tmp_path):
    published = torchvision.models.resnet18().eval()
    (tmp_path / "published").write_bytes(serialize(published.state_dict()))
    network = build_network(ModelSettings(encoder="resnet18-standard"))
    load_into(network, tmp_path / "published")
    published.fc = torch.nn.Identity()
    torch.testing.assert_close(network.embed(images()), published((images() / 255 - network.mean) / network.std))
    with pytest.raises(DataError, match=r"'conv1\.weight' has shape \[64, 3, 7, 7\]"):
        load_into(build_network(ModelSettings(encoder="resnet18")), tmp_path / "published")
    with pytest.raises(DataError, match="not written by fssl"):
        load_encoder(tmp_path / "published")


def test_only_registered_names_load():
    with pytest.raises(SettingsError, match="Unknown encoder"):
        build_network(ModelSettings(encoder="os:system"))
