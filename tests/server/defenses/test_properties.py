"""What must hold for every registered rule."""

import copy
import random

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fssl_common import registry
from fssl_common.errors import DataError, SettingsError
from fssl_common.models.weights import serialize
from fssl_common.tasks import task_of
from fssl_server.defenses.base import make_defense
from fssl_server.defenses.round import Upload
from fssl_server.defenses.rules.sorting import sort_columns
from fssl_server.rounds.coordinator import min_round_size
from fssl_server.settings import DefenseChoice, ServerSettings
from tests.support.rounds import BRIEF, SUPERVISED_PLAN, aggregator_of, fresh_network, images, perturbed, same_weights

# Every rule works on this task. Rounds over gRPC try them on both.
PLAN = SUPERVISED_PLAN
BASE = fresh_network(PLAN).snapshot()
every_rule = pytest.mark.parametrize("name", registry.registered("defense"))


def rule(name, **options):
    return make_defense(DefenseChoice(name=name, **options | BRIEF.get(name, {})))


def aggregator_for(defense, **aggregation):
    return aggregator_of(defense, task_of(PLAN), images(), torch.arange(8) % 2, **aggregation)


def aggregate(defense, uploads, **aggregation):
    outcome = aggregator_for(defense, **aggregation).aggregate(1, BASE, uploads)
    assert outcome.model_kept in (None, "no upload was accepted")
    return outcome


def uploads_of(seed, count):
    return [Upload(f"c{index}", perturbed(BASE, seed + index), 10 + index) for index in range(count)]


def assert_sound(outcome, count):
    assert len(outcome.verdicts) == count and all(verdict.reason for verdict in outcome.verdicts)
    assert outcome.weights.keys() == BASE.keys()
    for name, tensor in outcome.weights.items():
        assert (tensor.dtype, tensor.shape) == (
            BASE[name].dtype,
            BASE[name].shape,
        ) and tensor.isfinite().all()
        assert not name.endswith("running_var") or (tensor >= 0).all()


@every_rule
@settings(max_examples=2)
@given(seed=st.integers(0, 10**6), extra=st.integers(0, 4))
def test_order_changes_nothing_and_inputs_stay_as_they_are(name, seed, extra):
    uploads = uploads_of(seed, rule(name).min_uploads() + extra)
    before = copy.deepcopy([BASE, *(upload.weights for upload in uploads)])
    outcome = aggregate(rule(name), uploads)
    assert_sound(outcome, len(uploads))
    assert all(map(same_weights, before, [BASE, *(upload.weights for upload in uploads)]))
    shuffled = [Upload(u.client, dict(reversed(u.weights.items())), u.samples) for u in uploads]
    random.Random(seed).shuffle(shuffled)
    again = aggregate(rule(name), shuffled)
    assert again.verdicts == outcome.verdicts and same_weights(again.weights, outcome.weights)


@every_rule
def test_the_smallest_round_combines_the_statistics_too(name):
    outcome = aggregate(rule(name), uploads_of(0, rule(name).min_uploads()))
    assert_sound(outcome, rule(name).min_uploads())
    moved = not torch.equal(outcome.weights["encoder.1.running_mean"], BASE["encoder.1.running_mean"])
    assert moved == (outcome.model_kept is None)


@every_rule
def test_zero_updates_leave_the_model_as_it_is(name):
    outcome = aggregate(rule(name), [Upload(f"c{index}", BASE) for index in range(5)])
    assert_sound(outcome, 5)
    assert same_weights(outcome.weights, BASE)


@every_rule
def test_identical_uploads(name):
    weights = perturbed(BASE, 1)
    outcome = aggregate(rule(name), [Upload(f"c{index}", weights) for index in range(5)])
    assert_sound(outcome, 5)
    if name == "foolsgold":
        assert outcome.model_kept  # Twins are what it looks for.
    elif name not in ("fltrust", "sentry"):  # One rescales every update, and the other repairs the result.
        torch.testing.assert_close(outcome.weights, weights, atol=0.06 if name == "flame" else 1e-5, rtol=0)


@every_rule
def test_state_survives_a_resume(name):
    unbroken, resumed = aggregator_for(rule(name)), aggregator_for(rule(name))
    unbroken.aggregate(1, BASE, uploads_of(0, 5))
    resumed.restore(safetensors.torch.load(serialize(unbroken.state())))
    first, second = (aggregator.aggregate(2, BASE, uploads_of(3, 4)) for aggregator in (unbroken, resumed))
    assert first.verdicts == second.verdicts and same_weights(first.weights, second.weights)


def test_only_fedavg_listens_to_claims_and_the_operator_overrides_them():
    uploads = [Upload(f"c{index}", BASE, samples) for index, samples in enumerate((10, 10, 10**9))]

    def weights(name, **aggregation):
        return [verdict.weight for verdict in aggregate(rule(name), uploads, **aggregation).verdicts]

    assert weights("fedavg") == weights("eminspector", weighting="samples") == [0.25, 0.25, 0.5]
    assert weights("eminspector") == weights("fedavg", weighting="equal") == pytest.approx([1 / 3] * 3)
    assert weights("fedavg", client_weights={"c0": 2}) == [0.5, 0.25, 0.25]


@pytest.mark.parametrize("step_size", [0.5, 3])
def test_the_step_size_scales_the_update_but_never_extrapolates_statistics(step_size):
    plain, stepped = (aggregate(rule("krum"), uploads_of(0, 3), step_size=size) for size in (1, step_size))
    for name, factor in {"head.weight": step_size, "encoder.1.running_var": min(1, step_size)}.items():
        torch.testing.assert_close(stepped.weights[name] - BASE[name], factor * (plain.weights[name] - BASE[name]))
    assert sum(verdict.weight for verdict in stepped.verdicts) == step_size


def test_fltrust_says_at_start_that_it_needs_labels_for_this_task():
    with pytest.raises(DataError, match="put them in a folder for each"):
        aggregator_of(rule("fltrust"), task_of(PLAN), images())


@pytest.mark.parametrize("count", [1, 2, 3, 7, 10, 16, 33])
def test_the_sorting_network_sorts(count):
    matrix = torch.randint(9, (count, 2000), generator=torch.Generator().manual_seed(0)).float()
    assert torch.equal(torch.stack(sort_columns(matrix)), matrix.sort(dim=0).values)


def test_settings_that_can_never_hold_are_refused():
    with pytest.raises(SettingsError, match="krum needs 9 uploads, but clients_per_round is 8"):
        min_round_size(ServerSettings(defense="krum", clients_per_round=8), rule("krum", f=3).min_uploads())
    with pytest.raises(SettingsError, match=r"Did you mean 'defense\.boundary'"):
        rule("eminspector", boundry="mean")
