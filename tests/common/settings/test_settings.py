import pytest

from fssl_client.settings import ClientSettings
from fssl_common.errors import SettingsError
from fssl_common.runtime.commands import gather_settings
from fssl_common.settings.base import validate
from fssl_common.settings.layers import parse_assignments, read_toml, write_toml
from fssl_common.tasks.base import task_of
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
    assert server_settings({}).data.name == "digits" and task_of(server_settings({}).plan).augmentation.flip == 0
    private = server_settings({"inspection": {"data": "pictures"}})
    assert private.data.name == "private" and task_of(private.plan).augmentation.flip == 0.5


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


def test_a_file_builds_on_a_preset(tmp_path):
    assert all(load_experiment(name).attack.attackers for name in PRESETS)
    (tmp_path / "mine.toml").write_text('base = "paper"\n[attack]\nattackers = 4')
    experiment = load_experiment(str(tmp_path / "mine.toml"))
    assert (experiment.model.encoder, experiment.attackers, experiment.attack.epochs) == ("resnet18", 4, 9)


def test_a_tilde_in_a_path_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    server = server_settings({"run_dir": "~/run", "tls": "~/tls", "initial_weights": "~/start"})
    client = validate(
        ClientSettings, {"out": "~/out", "state_dir": "~/state", "role": "malicious", "attack": {"reference": "~/cat"}}
    )
    paths = (server.run_dir, server.tls, server.initial_weights, client.out, client.state_dir, client.attack.reference)
    assert {path.parent for path in paths} == {tmp_path}


@pytest.mark.parametrize("path", [r"C:\Users\me", r"D:\new\tests", r"\\nas\scans", r"data\pictures"])
def test_a_windows_path_in_double_quotes_is_explained(tmp_path, path):
    (file := tmp_path / "settings.toml").write_text(f'run_dir = "{path}"')
    with pytest.raises(SettingsError, match="single quotes"):
        read_toml(file)
    escaped = path.replace("\\", "\\\\")
    file.write_text(f"""# not "{path}"\nsingle = '{path}'\ndouble = "{escaped}"\n""")
    assert read_toml(file) == {"single": path, "double": path}


def test_a_presets_settings_go_to_the_attacks_and_tasks_that_have_them():
    def own(**given):
        experiment = load_experiment("demo", given)
        experiment.check_parts()
        return experiment.attack.own.keys(), experiment.task.own.keys()

    assert own(attack="self-anchored") == ({"honest_epochs", "epochs", "learning_rate", "lambda2"}, {"augmentation"})
    assert own(attack="dynamic", task="supervised") == ({"epochs", "learning_rate"}, set())
    assert own(attack="junk-noise")[0] == set()
    with pytest.raises(SettingsError, match="no effect on junk-noise"):
        own(attack={"name": "junk-noise", "lambda1": 2})
