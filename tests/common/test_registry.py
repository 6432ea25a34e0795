import subprocess
import sys

import pytest

from fssl_common import registry
from fssl_common.errors import SettingsError
from fssl_server.defenses.base import make_defense
from fssl_server.settings import DefenseChoice

RULE = "import fssl\nclass Mine(fssl.Defense):\n"


@pytest.mark.parametrize(
    ("source", "name", "complaint"),
    [
        (None, "Mine", "There is no file"),
        ("x = 1\n1 / 0", "Mine", "fails in line 2: ZeroDivisionError"),
        ("def (", "Mine", "SyntaxError"),
        (RULE + "    pass", "Mien", "Did you mean 'Mine'"),
        (RULE + "    pass", "Mine", "lacks the method aggregate"),
        (RULE + "    share = 0.5", "Mine", "as in `share: float = 0.5`"),
        ("class Mine: pass", "Mine", "must be a subclass of fssl.Defense"),
        (RULE + "    name: str = ''\n    def aggregate(self, round): pass", "Mine", "cannot have a setting 'name'"),
        ("krum = 1", "krum", "already called 'krum'"),
    ],
)
def test_a_file_that_gives_no_plug_in_is_explained(tmp_path, source, name, complaint):
    if source:
        (tmp_path / "mine.py").write_text(source)
    with pytest.raises(SettingsError, match=complaint):
        make_defense(DefenseChoice(name=f"{tmp_path}/mine.py:{name}"))


NOTEBOOK = """
import functools, torch, fssl
TABLE, WEIGHTS = {"a": [1]}, torch.tensor([2.0])
def helper(x=3): return 4
def make(enclosed):
    class Mine(fssl.Attack):
        constant = 5
        _private: int = 6
        @property
        def looked_up(self): return 7
        @torch.no_grad()
        def plant(self, network, job):
            return [helper() + TABLE["a"][0] + WEIGHTS + enclosed + 8 for _ in "a"]
    return Mine
Mine = make(9)
"""


def test_an_objects_fingerprint_follows_all_that_it_uses_and_nothing_else():
    def code(source):
        exec(source, names := {"__name__": "notebook"})
        return registry.code_of("attack", registry.add("attack", names["Mine"]))

    assert code(NOTEBOOK) == code(f"unrelated = 1\n\n{NOTEBOOK}")
    assert len({code(NOTEBOOK), *(code(NOTEBOOK.replace(digit, "77")) for digit in "123456789")}) == 10


def test_a_files_fingerprint_follows_the_files_beside_it(tmp_path):
    (tmp_path / "mine.py").write_text("import beside\ndef mine(): return beside.width()")
    script = "from fssl_common import registry; print(registry.code_of('encoder', 'mine.py:mine'))"
    codes = []
    for width in (1, 1, 22):
        (tmp_path / "beside.py").write_text(f"def width(): return {width}")
        codes.append(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))
    assert codes[0] == codes[1] != codes[2]
