import pytest
import torch

from fssl_common.data.images import Examples
from fssl_common.errors import DataError, SettingsError
from fssl_common.models.files import describe_model, load_encoder, load_into, save_encoder
from fssl_common.models.weights import read_weights, serialize
from fssl_common.runtime import devices
from fssl_common.settings.plan import Plan
from fssl_common.tasks import task_of
from tests.support.rounds import CPU, fresh_network, images

PICTURES = images().repeat(1, 1, 2, 2)


def plan_of(lora, seed=0, encoder="timm:test_vit"):
    return Plan(seed=seed, model={"encoder": encoder, "lora": lora}, training={"epochs": 2})


def trained():
    network = fresh_network(plan_of(2))
    task_of(plan_of(2)).train(network, Examples(PICTURES, torch.zeros(8)), devices.generator(CPU, 0))
    return network


def test_only_the_adapters_and_the_head_train_and_travel():
    first, network = fresh_network(plan_of(2)).snapshot(), trained()
    changed = {name for name, tensor in network.snapshot().items() if not torch.equal(tensor, first[name])}
    assert changed == set(network.part(first, "shared"))
    assert all("lora" in name or name.startswith("head.") for name in changed) and any("lora" in n for n in changed)


def test_a_finished_encoder_has_them_merged(tmp_path):
    network = trained()
    save_encoder(tmp_path / "saved", network.state_dict(), plan_of(2))
    (tmp_path / "of-the-run").write_bytes(serialize(network.state_dict(), describe_model(plan_of(2))))
    plain = fresh_network(plan_of(None)).encoder.state_dict()
    assert read_weights(tmp_path / "saved").keys() == plain.keys()
    for name in ("saved", "of-the-run"):
        loaded = load_encoder(tmp_path / name)
        assert loaded.encoder.state_dict().keys() == plain.keys()
        torch.testing.assert_close(loaded.embed(PICTURES), network.embed(PICTURES), atol=1e-4, rtol=0)


@pytest.mark.parametrize("rank", [2, 3])
def test_a_run_starts_from_plain_or_adapted_weights_with_the_same_embeddings(tmp_path, rank):
    for earlier in (trained(), fresh_network(plan_of(None, seed=1))):
        (tmp_path / "start").write_bytes(serialize(earlier.state_dict()))
        load_into(network := fresh_network(plan_of(rank, seed=2)), tmp_path / "start")
        torch.testing.assert_close(network.embed(PICTURES), earlier.embed(PICTURES), atol=1e-4, rtol=0)


def test_an_encoder_without_linear_layers_is_refused():
    with pytest.raises(SettingsError, match="has none"):
        fresh_network(plan_of(2, encoder="small-cnn"))


def test_half_an_adapter_is_named(tmp_path):
    weights = fresh_network(plan_of(None)).encoder.state_dict() | {"blocks.0.attn.qkv.lora_up": torch.zeros(3, 2)}
    (tmp_path / "odd").write_bytes(serialize(weights))
    with pytest.raises(DataError, match=r"unknown, such as 'blocks\.0\.attn\.qkv\.lora_up'"):
        load_into(fresh_network(plan_of(None)), tmp_path / "odd")
