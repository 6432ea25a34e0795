"""What an upload provokes costs only that upload, and no collapse is committed."""

from dataclasses import replace

import pytest
import torch
from pydantic import PrivateAttr

from benchmarks.sabotage import AIMS, federate
from fssl_common.errors import RoundError
from fssl_common.tasks import task_of
from fssl_server.defenses import Defense, Outcome, Verdict, judge
from fssl_server.defenses.health import effective_rank
from fssl_server.defenses.progress import Abandoned, Progress
from fssl_server.defenses.round import Upload
from fssl_server.defenses.rules.fedavg import FedAvg
from fssl_server.defenses.rules.median import Median
from fssl_server.defenses.rules.norm_clip import NormClip
from tests.support.rounds import (
    BRIEF,
    PLAN,
    aggregator_of,
    fresh_network,
    images,
    perturbed,
    same_weights,
    vector_round,
)

BASE = fresh_network().snapshot()


def uploads(count, **changed):
    statistics = {name: tensor for name, tensor in BASE.items() if "running" in name}
    honest = [Upload(f"c{index}", perturbed(BASE, index, 0.002) | statistics) for index in range(count)]
    return [Upload(u.client, u.weights | changed.get(u.client, {})) for u in honest]


def aggregate(defense, admitted, **settings):
    return aggregator_of(defense, task_of(PLAN), images(16), **settings).aggregate(1, BASE, admitted)


MARKED = {"head.3.bias": torch.full_like(BASE["head.3.bias"], 0.125)}


class Allergic(Defense):
    """It counts its rounds, and raises on a marked upload."""

    _rounds: int = 0

    def min_uploads(self):
        return 3

    def state(self):
        return {"rounds": torch.tensor([self._rounds])}

    def restore(self, state):
        self._rounds = int(state["rounds"])

    def aggregate(self, round):
        assert len(round) >= 3
        self._rounds += 1
        if any(torch.equal(upload.weights["head.3.bias"], MARKED["head.3.bias"]) for upload in round.uploads):
            raise ZeroDivisionError
        return judge(round, round.shares(torch.ones(len(round))), round.norms, ["fine"] * len(round))


@pytest.mark.parametrize(("count", "culprits"), [(3, ["c0"]), (3, ["c2"]), (7, ["c1", "c5", "c6"])])
def test_an_upload_that_makes_the_rule_raise_is_rejected_alone(count, culprits):
    admitted = uploads(count, **dict.fromkeys(culprits, MARKED))
    aggregator = aggregator_of(Allergic(), task_of(PLAN), images(16), bounds={"max_lead": None})
    outcome = aggregator.aggregate(1, BASE, admitted)
    assert [v.client for v in outcome.verdicts if not v.accepted] == culprits and not outcome.model_kept
    assert all("ZeroDivisionError" in verdict.reason for verdict in outcome.verdicts if not verdict.accepted)
    others = aggregate(
        FedAvg(), [upload for upload in admitted if upload.client not in culprits], bounds={"max_lead": None}
    )
    assert same_weights(outcome.weights, others.weights) and aggregator.state()["rule/rounds"] == 1


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (KeyError("bug"), "the defense failed"),
        (MemoryError(), "machine failed"),
        (torch.cuda.OutOfMemoryError(), "machine failed"),
    ],
)
def test_a_failure_that_is_no_uploads_ends_the_round_with_its_cause(error, cause):
    class Broken(Defense):
        def aggregate(self, round):
            raise error

    with pytest.raises(RoundError, match=cause):
        aggregate(Broken(), uploads(3))


def test_an_abandoned_round_stops_at_the_next_pass_and_is_forgotten():
    progress = Progress()

    class Endless(Allergic):
        def aggregate(self, round):
            self._rounds, progress.abandoned = 99, True
            while True:
                round.network.embed(round.images)

    aggregator = aggregator_of(Endless(), task_of(PLAN), images())
    with pytest.raises(Abandoned):
        aggregator.aggregate(1, BASE, uploads(3), progress)
    assert aggregator.state()["rule/rounds"] == 0


COLLAPSES = {
    "no slope": {"head.1.bias": BASE["head.1.bias"] - 60},
    "all images alike": {"encoder.10.bias": BASE["encoder.10.bias"] + 1e4},
    "finite": {"encoder.0.weight": BASE["encoder.0.weight"] * 1e38},
}


@pytest.mark.parametrize("culprit", ["c0", "c2"])
def test_a_rule_that_clips_does_not_hide_the_culprit_from_the_search(culprit):
    far = {"encoder.0.weight": BASE["encoder.0.weight"] + 40}
    admitted = uploads(3, **dict.fromkeys(("c0", "c1", "c2"), far) | {culprit: COLLAPSES["no slope"]})
    outcome = aggregate(NormClip(), admitted, bounds={"max_lead": None})
    assert [verdict.client for verdict in outcome.verdicts if not verdict.accepted] == [culprit]


def test_a_rule_that_runs_twice_for_a_stage_remembers_the_round_once():
    class Counting(Median):
        _rounds: list = PrivateAttr(default_factory=list)

        def aggregate(self, round):
            self._rounds.append(round.number)
            outcome = super().aggregate(round)
            return Outcome(outcome.weights, [replace(v, reason=str(self._rounds)) for v in outcome.verdicts])

    aggregator = aggregator_of(Counting(steering=True), task_of(PLAN), images())
    pushing = {"head.1.bias": BASE["head.1.bias"] + 0.04}
    *_, last = (aggregator.aggregate(number, BASE, uploads(3, c0=pushing)) for number in (1, 2, 3))
    assert not last.verdicts[0].accepted and last.verdicts[1].reason == "[1, 2, 3]"


def test_lagging_statistics_are_no_collapse_and_a_warning_only_once_they_had_settled():
    aggregator = aggregator_of(FedAvg(), task_of(PLAN), images(16))
    lagging = uploads(1, c0={"encoder.1.running_var": BASE["encoder.1.running_var"] * 1e12})
    first, _, again = (aggregator.aggregate(1, BASE, admitted) for admitted in (lagging, uploads(1), lagging))
    assert first.health.spread < 1e-8 and not first.model_kept and not first.health.warning
    assert "BatchNorm's statistics" in again.health.warning and not again.model_kept


def test_judge_refuses_flags_and_records_no_negative_weight():
    round = vector_round([1, 1])
    with pytest.raises(ValueError, match="shares"):
        judge(round, torch.tensor([True, True]), round.norms, "ab")
    assert [verdict.weight for verdict in judge(round, [-1, 0.5], [0, 0], "ab").verdicts] == [0, 0.5]


@pytest.mark.parametrize("cause", COLLAPSES)
def test_a_collapse_is_not_committed(cause):
    unbounded = {"bounds": {"max_lead": None}}
    one = aggregate(FedAvg(), uploads(3, c1=COLLAPSES[cause]), **unbounded)
    assert [v.accepted for v in one.verdicts] == [True, False, True] and cause in one.verdicts[1].reason
    assert one.health.warning is None and not one.model_kept
    everybody = aggregate(FedAvg(), uploads(3, **dict.fromkeys(("c0", "c1", "c2"), COLLAPSES[cause])), **unbounded)
    assert cause in everybody.model_kept and same_weights(everybody.weights, BASE)


def test_a_majority_that_sends_no_change_is_not_taken_for_progress():
    echoes = [Upload(client, BASE) for client in "ab"]
    assert "change nothing" in aggregate(NormClip(), [*echoes, *uploads(1)]).model_kept


def test_a_rule_that_returns_ruin_changes_nothing():
    class Explosive(Defense):
        def aggregate(self, round):
            weights = round.base | {"head.3.weight": round.base["head.3.weight"] * torch.inf}
            return Outcome(weights, [Verdict(True, 1, torch.nan, "")] * len(round))

    outcome = aggregate(Explosive(), uploads(3))
    assert "finite training step" in outcome.model_kept and same_weights(outcome.weights, BASE)


def test_the_effective_rank_by_hand():
    assert effective_rank(torch.eye(5)) == pytest.approx(4)
    assert effective_rank(torch.tensor([[1.0, 0], [0, 1], [1, 0]])) == pytest.approx(1)
    assert effective_rank(torch.ones(4, 4)) == 0


SMALL = {"model": {"image_size": 16}, "training": {"epochs": 2}, "inspection": {"images": 32}}


@pytest.mark.slow
def test_with_no_defense_the_health_check_still_stops_the_head_from_being_killed():
    outcome = federate(3, AIMS["head norm"], 22, SMALL | {"defense": "fedavg"}, blunt=True)
    assert outcome.health_warnings and "no slope" in outcome.reasons[0] and outcome.accuracy > 0.8


def test_the_default_defense_names_that_saboteur_from_the_first_round():
    outcome = federate(3, AIMS["head norm"], 3, SMALL | {"defense": BRIEF["sentry"]}, blunt=True)
    assert not outcome.saboteur_entered and all("its changes to head.1." in reason for reason in outcome.reasons)
