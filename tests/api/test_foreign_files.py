import json

import safetensors.torch
import timm
import torch

from tests.support.parties import fssl


def test_inspect_takes_a_round_that_another_framework_saved(tmp_path):
    (uploads := tmp_path / "uploads").mkdir()
    base = timm.create_model("test_vit", img_size=32).state_dict()
    safetensors.torch.save_file(base, tmp_path / "global.safetensors")
    for site, step in {"a": 0.001, "b": 0.002, "c": 0.003, "far": 0.05, "broken": torch.nan}.items():
        torch.save({f"module.{name}": tensor + step for name, tensor in base.items()}, uploads / f"{site}.pth")
    command = ["inspect", tmp_path / "global.safetensors", uploads, "--inspection-data", "digits", "--json"]
    assert "name its architecture" in fssl(*command, code=3)
    found = json.loads(fssl(*command, "--defense", "krum", "--set", "model.encoder=timm:test_vit"))
    assert [verdict["client"] for verdict in found["verdicts"] if verdict["accepted"]] in (["a"], ["b"])
    assert [refusal["client"] for refusal in found["refusals"]] == ["broken"]
