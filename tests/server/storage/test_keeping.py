"""What a run keeps of its earlier rounds."""

import pytest

from fssl_server.storage.run_folder import is_kept
from tests.support.runs import run_here


def test_older_models_are_kept_at_doubling_intervals(tmp_path):
    assert run_here(tmp_path, 11, keep_models=1).kept_models() == [0, 4, 8, 10, 11]
    for newest in (100, 1000):
        kept = [0, *(number for number in range(1, newest + 1) if is_kept(number, newest - number, 10))]
        assert len(kept) <= 18
        for suspect in range(1, newest + 1):
            assert suspect - max(number for number in kept if number < suspect) <= 2 * (newest - suspect + 1)


def test_tensorboard_shows_each_round_once_after_a_resume(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for rounds in (2, 3):
        folder = run_here(tmp_path, rounds, loss=1.5, tensorboard=True)
    points = events.EventAccumulator(str(folder.curves / "server")).Reload().Scalars("clients/claimed loss")
    assert [(point.step, point.value) for point in points] == [(1, 1.5), (2, 1.5), (3, 1.5)]
