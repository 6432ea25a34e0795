"""What triggerscan makes of its findings, with made-up ones, so that no processor's rounding decides."""

import pytest
import torch

from fssl_common.models.network import build_network
from fssl_common.settings.plan import ModelSettings
from fssl_server.defenses.rules import triggerscan
from fssl_server.defenses.rules.triggerscan import TriggerScan
from fssl_server.defenses.trigger_search import Finding, is_deep
from tests.support.rounds import vector_round


class MadeUpSearch:
    def __init__(self, score, drift, asked):
        self.finding, self.drift, self._asked = (
            Finding(score, torch.zeros(4, 2, 2), torch.ones(4, 2, 2)),
            lambda: drift,
            asked,
        )

    def __getattr__(self, kind):
        self._asked.add(kind)
        return lambda *_: self.finding


@pytest.fixture
def decide(monkeypatch):
    def decide(scores, drifts=None, lengths=None, deep=False):
        def searches(round, models, area, purpose):
            return (
                MadeUpSearch(*found, decide.asked) for found in zip(scores, drifts or [0.2] * len(scores), strict=True)
            )

        monkeypatch.setattr(triggerscan, "searches", searches)
        monkeypatch.setattr(triggerscan, "is_deep", lambda network: deep)
        monkeypatch.setattr(triggerscan, "with_neutral_statistics", lambda round, upload: None)
        decide.asked = set()
        return TriggerScan().aggregate(vector_round(lengths or [1] * len(scores))).verdicts

    return decide


@pytest.mark.parametrize(
    ("scores", "drifts", "accepted"),
    [
        ([0.5, 0.5, 0.99], None, True),
        ([0.5, 0.5, 1.01], None, False),  # Twice the median.
        ([0.01, 0.01, 0.15], None, True),
        ([0.01, 0.01, 0.17], None, False),  # The median plus the margin.
        ([0.01, 0.01, 0.9], [1, 1, 1], True),  # The margin widens while the model moves fast ...
        ([0.01, 0.01, 1.6], [9, 9, 9], False),  # ... but only so far.
        ([0, 0, 0], [0.2, 0.2, 0.59], True),
        ([0, 0, 0], [0.2, 0.2, 0.61], False),  # Three times the median drift.
        ([0, 0, 0], [0, 0, 0.09], True),
        ([0, 0, torch.inf], None, False),
    ],
)
def test_the_limits(decide, scores, drifts, accepted):
    assert [verdict.accepted for verdict in decide(scores, drifts)] == [True, True, accepted]


def test_only_a_real_finding_is_handed_on_to_be_unlearnt(decide):
    verdicts = decide([0, 0, 0, 0, 2, torch.inf, 0], [0.2] * 6 + [5])
    assert [verdict.trigger is not None for verdict in verdicts] == [False] * 4 + [True, False, False]
    assert [verdict.evidence is not None for verdict in verdicts] == [False] * 4 + [True] * 3


def test_a_long_update_enters_at_the_median_length(decide):
    assert [verdict.weight for verdict in decide([0, 0, 0], lengths=[1, 2, 8])] == pytest.approx([1 / 3, 1 / 3, 1 / 12])


def test_deep_encoders_alone_get_the_plain_searches(decide):
    decide([0, 0, 0])
    assert decide.asked == {"from_scratch", "from_best", "coarsely"}
    decide([0, 0, 0], deep=True)
    assert decide.asked == {"plainly", "from_best", "coarsely", "plainly_and_coarsely"}
    networks = [build_network(ModelSettings(encoder=name)) for name in ("small-cnn", "resnet18")]
    assert list(map(is_deep, networks)) == [False, True]
