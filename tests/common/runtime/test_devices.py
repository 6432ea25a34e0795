"""Choosing a GPU, against a made-up driver."""

import pytest
import torch

from fssl_common.errors import SettingsError
from fssl_common.runtime import devices, limits
from fssl_server.settings import server_settings


@pytest.fixture
def cards(monkeypatch):
    def install(*capabilities, built=("sm_75", "sm_80", "sm_90", "compute_90")):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capabilities[index])
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Old Card")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(built))
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
        devices._has_kernels.cache_clear()

    yield install
    devices._has_kernels.cache_clear()


def test_an_absent_gpu_is_an_error(cards):
    cards()
    assert devices.pick_device("auto").type == "cpu"
    with pytest.raises(SettingsError, match="no CUDA GPU"):
        devices.pick_device("cuda")


def test_auto_passes_over_a_gpu_for_which_there_are_no_kernels(cards, caplog):
    cards((6, 1))
    assert devices.pick_device("auto").type == "cpu" and "cu126" in caplog.text
    cards((7, 0), (8, 6), (12, 0))
    assert list(map(str, devices.usable_devices("auto"))) == ["cuda:1", "cuda:2"]
    with pytest.raises(SettingsError, match="no kernels for the Old Card"):
        devices.pick_device("cuda:0")
    cards((12, 0), built=("sm_80", "sm_90"))
    assert devices.pick_device("auto").type == "cpu"


def test_a_gpu_is_chosen_by_its_number(cards):
    cards((9, 0), (9, 0))
    assert str(devices.pick_device(server_settings({"device": "cuda:1"}).device)) == "cuda:1"
    with pytest.raises(SettingsError, match="only cuda:0 to cuda:1"):
        devices.pick_device("cuda:2")
    with pytest.raises(SettingsError, match="auto, cpu, cuda or cuda:N"):
        server_settings({"device": "gpu"})


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"pod/app/cpu.max": "max 100000"}, 64),
        ({"pod/app/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, files, cores):
    for name, text in {"own": "0::/pod/app\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "OWN_CGROUP", tmp_path / "own")
    monkeypatch.setattr(limits.os, "sched_getaffinity", lambda pid: range(64))
    assert limits.usable_cores() == cores
