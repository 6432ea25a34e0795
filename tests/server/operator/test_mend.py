"""Whatever is damaged in a run folder, the error names it and a command that works."""

import random
import shlex
import shutil

import pytest

from fssl_common.errors import RunFolderError
from fssl_server.storage.run_folder import RunFolder
from tests.support.parties import fssl
from tests.support.runs import run_here


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return run_here(tmp_path_factory.mktemp("whole") / "run", 4)


@pytest.fixture
def folder(whole, tmp_path):
    return RunFolder(shutil.copytree(whole.path, tmp_path / "my run"))


def resumed_by_the_advice(folder, named, **settings):
    with pytest.raises(RunFolderError, match=named) as error:
        run_here(folder.path, 5, **settings)
    name, *arguments = shlex.split(str(error.value).splitlines()[-1])
    assert name == "fssl" and fssl(*arguments)
    return run_here(folder.path, 5, **settings).records()


def flip(path, place, bit=0):
    content = bytearray(path.read_bytes())
    content[place] ^= 1 << bit
    path.write_bytes(content)


@pytest.mark.parametrize("line", [0, 1, 3])
def test_a_damaged_line_costs_only_its_own_verdicts(whole, folder, line):
    flip(folder.log, sum(map(len, folder.lines()[:line])))
    records = resumed_by_the_advice(folder, f"Line {line + 1} of .* is damaged")
    assert [record.lost for record in records] == [number == line for number in range(5)]
    assert [record.model_sha256 for record in records[:4]] == [record.model_sha256 for record in whole.records()]
    assert "its record was lost" in open(fssl("report", folder.path).strip()).read()  # noqa: PTH123, SIM115


def test_any_flipped_bit_in_the_log_leaves_the_newest_model(whole, tmp_path):
    rng, content = random.Random(0), whole.log.read_bytes()
    # Line ends, round numbers and the last digest matter most.
    places = [
        content.index(b"\n"),
        len(content) - 1,
        content.index(b'"round":2') + 8,
        content.rindex(b"model_sha256") + 20,
    ]
    for number, place in enumerate(
        [*places, content.rindex(b"state_sha256") + 20, *rng.sample(range(len(content)), 25)]
    ):
        folder = RunFolder(shutil.copytree(whole.path, tmp_path / str(number)))
        flip(folder.log, place, rng.randrange(7))
        fssl("mend", folder.path)
        assert folder.recover() == whole.newest_model.read_bytes() and len(folder.records()) == 4, place
        assert sum(record.lost for record in folder.records()) <= 2
        folder.read_state(folder.records()[-1])


def test_a_rollback_needs_only_the_lines_before_its_round(folder):
    flip(folder.log, sum(map(len, folder.lines()[:2])))
    assert "fssl mend" in fssl("rollback", folder.path, "--to", 3, code=4)
    fssl("rollback", folder.path, "--to", 2)
    assert len(run_here(folder.path, 3).records()) == 3


@pytest.mark.parametrize("lines", [0, 1, 3])
def test_a_log_that_was_cut_short_costs_no_model(whole, folder, lines):
    folder.prune(1, 4)
    folder.log.write_bytes(b"".join(folder.lines()[:lines]))
    records = resumed_by_the_advice(folder, "there is a model of round 4")
    assert records[3].model_sha256 == whole.records()[3].model_sha256 and sum(r.lost for r in records) == 4 - lines


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b'{"format": 2}', b'{"site": {"seat": "x"}}', b"\xff\xfe"])
@pytest.mark.parametrize("name", ["clients.json", "run.json", "secret", "state/round-000004.safetensors"])
def test_a_damaged_part_costs_no_round(whole, folder, name, content):
    (folder.path / name).write_bytes(content)
    assert resumed_by_the_advice(folder, f"{name} is (missing or )?damaged")[:3] == whole.records()[:3]
    assert folder.model(4).read_bytes() == whole.model(4).read_bytes()
    assert content in [path.read_bytes() for path in folder.path.glob("damaged-*/*") if path.is_file()]


def test_a_flipped_bit_in_the_state_is_noticed(folder):
    flip(folder.state(4), -1)
    assert len(resumed_by_the_advice(folder, "round-000004.safetensors is missing or damaged")) == 5


def test_a_model_comes_back_from_its_twin_or_else_the_run_goes_back(whole, folder):
    flip(folder.model(4), -1)
    assert "from model.safetensors" in fssl("mend", folder.path) and folder.records() == whole.records()
    assert "Nothing in" in fssl("mend", folder.path)
    flip(folder.model(4), -1)
    flip(folder.newest_model, -2)
    assert "back at round 3" in fssl("mend", folder.path) and folder.records() == whole.records()[:3]


def test_with_its_settings_lost_a_run_still_refuses_another_model(folder):
    folder.header.unlink()
    fssl("mend", folder.path)
    with pytest.raises(RunFolderError, match="other settings"):
        run_here(folder.path, 5, **{"model.encoder": "lenet", "model.image_size": 32})


def test_the_only_sound_copy_of_the_newest_model_survives(whole, folder):
    flip(folder.log, sum(map(len, folder.lines()[:3])))
    flip(folder.model(4), -1)
    assert resumed_by_the_advice(folder, "Line 4")[3].model_sha256 == whole.records()[3].model_sha256


def test_two_copies_of_a_corrupt_model_do_not_outvote_the_log(whole, folder):
    flip(folder.model(4), -1)
    shutil.copy(folder.model(4), folder.newest_model)
    assert "back at round 3" in fssl("mend", folder.path)
    assert folder.newest_model.read_bytes() == whole.model(3).read_bytes()


def test_a_run_without_its_models_folder_goes_on_from_the_published_model(whole, folder):
    shutil.rmtree(folder.model(0).parent)
    assert resumed_by_the_advice(folder, "missing or damaged")[3].model_sha256 == whole.records()[3].model_sha256


def test_a_rollback_to_a_damaged_model_lists_the_intact_ones(folder):
    flip(folder.model(2), -1)
    assert "It keeps: 0, 1, 3." in fssl("rollback", folder.path, "--to", 2, code=4)


def test_lost_settings_do_not_let_another_image_size_in(folder):
    folder.header.unlink()
    assert "fssl mend" in fssl("report", folder.path, code=4) and fssl("mend", folder.path)
    with pytest.raises(RunFolderError, match=r"model\.image_size"):
        run_here(folder.path, 5, **{"model.image_size": 24})


def test_a_token_of_zero_bytes_is_made_anew(folder):
    (folder.path / "operator.token").write_bytes(bytes(64))
    assert folder.token("operator.token").isalnum()
