import pytest
import torch

from fssl_client.settings import ClientSettings
from fssl_common.errors import SettingsError
from fssl_common.runtime.commands import gather_settings
from fssl_common.runtime.devices import pick_device
from fssl_common.settings.base import validate
from fssl_common.settings.layers import parse_assignments, read_toml, write_toml
from fssl_common.wire.addresses import check_transport
from fssl_lab.experiment.settings import PRESETS, load_experiment
from fssl_server.settings import server_settings


def test_flags_beat_the_file_and_set_beats_both(tmp_path):
    file = tmp_path / "notepad.toml"
    file.write_bytes(b'\xef\xbb\xbfrounds = 1\r\nseed = 1\r\nquorum = 0.9\r\ndefense = "krum"\r\n')
    values = gather_settings(file, {"rounds": 2, "seed": 2, "listen": None}, ["seed=3", "defense.f=1", "deadline=none"])
    settings = server_settings(values)
    assert (settings.quorum, settings.rounds, settings.seed, settings.deadline) == (0.9, 2, 3, None)
    assert settings.defense.model_dump() == {"name": "krum", "f": 1}
    write_toml(file, settings)
    assert server_settings(read_toml(file)) == settings


@pytest.mark.parametrize(
    ("assignment", "complaint"),
    [
        ("training.epoch=3", "Unknown setting 'training.epoch'. Did you mean 'training.epochs'"),
        ("batch_size=3", "Did you mean 'training.batch_size'"),
        ("rounds=many", "rounds: Input should be a valid integer"),
        ("training.learning_rate=nan", "finite"),
        ("data.name=private", "--inspection-data"),
        ("rounds", "KEY=VALUE"),
        ("always_select=['a b']", "An id is"),
    ],
)
def test_bad_settings_are_named(assignment, complaint):
    with pytest.raises(SettingsError, match=complaint):
        server_settings(parse_assignments([assignment]))


def test_own_inspection_images_mean_private_data():
    assert server_settings({}).data.name == "digits" and server_settings({}).task.augmentation.flip == 0
    private = server_settings({"inspection": {"data": "pictures"}})
    assert private.data.name == "private" and private.task.augmentation.flip == 0.5


def test_attack_flags_need_the_role():
    with pytest.raises(SettingsError, match="--role malicious"):
        validate(ClientSettings, {"attack": {"trigger": "coordinated"}})


def test_plain_text_stays_on_loopback():
    for address in ("localhost:1", "127.0.0.9:1", "[::1]:1"):
        check_transport(address, None, False)
    for address in ("0.0.0.0:1", "[::]:1", "localhost.invalid:1"):
        check_transport(address, None, True)
        with pytest.raises(SettingsError, match="--tls"):
            check_transport(address, None, False)


def test_an_absent_gpu_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert pick_device("auto").type == "cpu"
    with pytest.raises(SettingsError, match="no CUDA GPU"):
        pick_device("cuda")


def test_a_file_builds_on_a_preset(tmp_path):
    assert all(load_experiment(name).attackers for name in PRESETS)
    (tmp_path / "mine.toml").write_text('base = "paper"\n[attack]\nattackers = 4')
    experiment = load_experiment(str(tmp_path / "mine.toml"))
    assert (experiment.model.encoder, experiment.attackers, experiment.attack.epochs) == ("resnet18", 4, 9)
