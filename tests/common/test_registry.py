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


def test_an_objects_fingerprint_follows_its_code_and_not_its_address():
    def code(body, helper="1", constant=2):
        names = {"__name__": "notebook"}
        exec(f"LIMIT = {constant}\ndef helper(): return {helper}\nclass Mine:\n    def f(self): return {body}", names)
        return registry.code_of("defense", registry.add("defense", names["Mine"]))

    same = "[helper() + LIMIT for _ in 'a']"
    assert code(same) == code(same)
    assert len({code(same), code(same, helper="3"), code(same, constant=3), code(same.replace("+", "-"))}) == 4
