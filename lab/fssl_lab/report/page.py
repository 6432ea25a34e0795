"""What a report is made of, and writing it out. Whatever came from a user or a client stays text."""

import base64
import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import jinja2

from fssl_common.runtime.files import PRIVATE_FILE, PRIVATE_FOLDER, write_atomically
from fssl_common.runtime.logs import printable


@dataclass(frozen=True)
class Link:
    """In a table's cell. `href` is fssl's own, never a user's text."""

    text: str
    href: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Table:
    name: str
    """Of its CSV and Markdown files."""
    caption: str
    headings: Sequence[str]
    rows: Sequence[Sequence[object]]
    folded: bool = False


@dataclass(frozen=True)
class Picture:
    caption: str
    png: bytes

    @property
    def uri(self) -> str:
        return "data:image/png;base64," + base64.b64encode(self.png).decode()


@dataclass(frozen=True)
class MapRow:
    client: str
    malicious: bool
    cells: list[tuple[str, str]]
    """For each round: the kind of the upload's fate, or idle; and the reason."""


@dataclass(frozen=True)
class VerdictMap:
    rounds: list[int]
    rows: list[MapRow]
    caption: str


@dataclass(frozen=True)
class Gallery:
    caption: str
    pictures: list[Picture]


Part = Table | Picture | Gallery | VerdictMap | str


@dataclass
class Section:
    title: str
    parts: list[Part] = field(default_factory=list)


def cell_text(value: object) -> str:
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else printable(str(value))


def write_page(title: str, sections: Sequence[Section], out: Path) -> Path:
    """For the owner alone, since a client that reads its verdicts could tune itself against the defense."""
    out.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    environment.filters |= {"text": cell_text, "kind": lambda part: type(part).__name__}
    page = environment.get_template("page.html").render(title=title, sections=sections, version=version("fssl"))
    write_atomically(out / "report.html", page.encode(errors="replace"), PRIVATE_FILE)
    for table in (part for section in sections for part in section.parts if isinstance(part, Table)):
        stem = re.sub(r"[^\w-]+", "-", table.name).strip("-")
        write_atomically(out / f"{stem}.csv", _csv(table).encode("utf-8-sig"), PRIVATE_FILE)  # Excel needs the mark.
        write_atomically(out / f"{stem}.md", markdown(table).encode(), PRIVATE_FILE)
    return out / "report.html"


def _csv(table: Table) -> str:
    def inert(value: object) -> str:
        text = cell_text(value)
        return f"'{text}" if isinstance(value, str | Link) and text.lstrip().startswith(tuple("=+-@")) else text

    buffer = io.StringIO()
    csv.writer(buffer).writerows([inert(value) for value in row] for row in (table.headings, *table.rows))
    return buffer.getvalue()


def markdown(table: Table) -> str:
    escapes = str.maketrans({char: f"\\{char}" for char in "\\|<>[]*`&"})

    def line(row: Sequence[object]) -> str:
        return "| " + " | ".join(cell_text(value).translate(escapes) for value in row) + " |\n"

    return "".join(map(line, (table.headings, ["---"] * len(table.headings), *table.rows)))
