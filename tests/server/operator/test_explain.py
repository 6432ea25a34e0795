import io
import shlex

import pytest
from PIL import Image

from fssl_server.storage.run_folder import RunFolder
from tests.support.parties import fssl
from tests.support.runs import run_here


@pytest.fixture
def folder(tmp_path):
    return run_here(tmp_path / "my run", 5)


def reject(folder: RunFolder, *numbers):
    records = folder.records()
    for number in numbers:
        records[number - 1].verdicts[0].accepted, records[number - 1].verdicts[0].reason = False, "a made-up finding"
        Image.new("RGBA", (16, 16), (255, 0, 0, 255)).save(mark := io.BytesIO(), "PNG")
        folder.save_evidence(number, "site", mark.getvalue())
    folder.log.write_text("".join(record.model_dump_json() + "\n" for record in records))


def test_it_tells_the_findings_shows_the_mark_and_gives_commands_that_work(folder):
    assert "Nothing was found" in (text := fssl("explain", folder.path, "site")) and "--to 0" in text
    assert "site" in fssl("explain", folder.path, "sight", code=2)
    reject(folder, 3, 4)
    text = fssl("explain", folder.path, "site")
    assert "3 uninspected, 2 rejected" in text and "rounds: 3 to 4." in text and "rounds: 1 to 2, 5." in text
    with Image.open(folder.path / "explained/site.png") as picture:
        assert picture.getpixel((400, 9)) == (255, 0, 0) != picture.getpixel((9, 9))
    rollbacks = [shlex.split(line)[1:] for line in text.splitlines() if "fssl rollback" in line]
    for command, rounds_left in zip(rollbacks, (2, 0), strict=True):
        assert fssl(*command) and len(folder.records()) == rounds_left


def test_a_client_that_never_entered_leaves_nothing_to_undo(folder):
    reject(folder, 1, 2, 3, 4, 5)
    assert "nothing to undo" in (text := fssl("explain", folder.path, "site")) and "rollback" not in text


def test_a_lost_round_may_have_let_it_in(folder):
    reject(folder, 1, 2, 3, 4, 5)
    folder.log.write_bytes(b"".join([*folder.lines()[:2], b"rot\n", *folder.lines()[3:]]))
    fssl("mend", folder.path)
    assert "may have entered them: 3." in (text := fssl("explain", folder.path, "site")) and "--to 2" in text
