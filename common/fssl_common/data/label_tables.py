"""A CSV file that gives pictures their classes, as spreadsheets save it."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fssl_common.data.layout import split_words
from fssl_common.errors import DataError

SUFFIXES = (".csv", ".tsv")
_DELIMITERS = ",;\t|"
_LABEL_HEADINGS = (
    *("label", "labels", "class", "classname", "labelname", "category", "classid", "labelid"),
    *("target", "diagnosis", "dx", "finding"),
)
_FILE_HEADING = re.compile("file|image|img|picture|path")
_FAILED_FORMULA = re.compile(r"#N/A|#[A-Z/0]+[!?]")
_NUMBER = re.compile(r"\d+(\.0+)?")
_MARKS = {"0": 0, "1": 1, "false": 0, "true": 1}
_SPLIT_HEADINGS = ("split", "set", "subset")
MAX_TABLE_BYTES = 64 << 20
_PATH_PARTS = 4
_SEVERAL = -1

Row = tuple[int, list[str]]
"""A line's number and its cells."""


@dataclass
class LabelTable:
    labels: dict[int, str] = field(default_factory=dict)
    """By a picture's place in the list of paths."""
    splits: dict[int, str] = field(default_factory=dict)
    strangers: list[tuple[int, str]] = field(default_factory=list)
    """The line and the name of each row that names no picture."""


class PictureIndex:
    """Finds a picture by the end of its path, with or without the suffix."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._places: dict[str, int] = {}
        self._folders: set[str] = set()
        for place, path in enumerate(paths):
            parts = _parts(path)
            self._folders.update(parts[-2:-1])
            stem = _parts(parts[-1].removesuffix(".gz").rpartition(".")[0] or parts[-1])
            for key in {*_endings(parts), *_endings(parts[:-1] + stem)}:
                self._places[key] = _SEVERAL if key in self._places else place

    def find(self, cell: str) -> int | None:
        """A table may be older than the pictures' format or their folder's name."""
        for parts in map(_parts, (cell, re.sub(r"\.(0+|[A-Za-z]{3,5})$", "", cell))):
            in_known_folder = not self._folders.isdisjoint(parts[-2:-1])
            for key in _endings(parts)[: len(parts) - in_known_folder]:
                if key in self._places:
                    return self._places[key]
        return None


def is_meant_for_labels(path: Path) -> bool:
    return "label" in path.stem.lower()


def may_be_for_labels(path: Path) -> bool:
    return is_meant_for_labels(path) or bool(split_words(path.stem)) or "truth" in path.stem.lower()


def read_table(path: Path, pictures: PictureIndex) -> LabelTable | None:
    """None for a table that is about something else."""
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise DataError(f"{path} passes the limit of {MAX_TABLE_BYTES >> 20} MiB. Keep only the names and the labels.")
    rows = _rows(path, pictures)
    file_column = _file_column(rows, pictures)
    if file_column is None:
        return None
    header, rows = _split_header(rows, file_column, pictures)
    headings = list(map(_heading, header))
    split_column = next((headings.index(name) for name in _SPLIT_HEADINGS if name in headings), None)
    others = [c for c in range(len(header)) if c not in (file_column, split_column) and any(r[c] for _, r in rows)]
    labels = _labels(path, header, headings, others, rows)
    if labels is None:
        return None
    table = LabelTable()
    for (line, cells), label in zip(rows, labels, strict=True):
        place = pictures.find(cells[file_column])
        if place is None:
            table.strangers.append((line, cells[file_column]))
        elif place == _SEVERAL:
            raise DataError(f"{path}, line {line}: several pictures fit {cells[file_column]!r}. Give its folder too.")
        elif label and table.labels.setdefault(place, label) != label:
            raise DataError(
                f"{path}, line {line}: {cells[file_column]!r} has the class {label!r}, "
                f"but an earlier line gives it {table.labels[place]!r}. Keep one of them."
            )
        elif split_column is not None:
            table.splits[place] = cells[split_column]
    return table


def _rows(path: Path, pictures: PictureIndex) -> list[Row]:
    """Without empty ones, all equally long, and cut at the delimiter that sets the most file names apart."""

    def cut(text: str, delimiter: str) -> list[Row]:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
        return [(line, cells) for line, cells in rows if any(cells)]

    def names_found(delimiter: str) -> int:
        rows = cut(text[: 1 << 16], delimiter)
        return sum(1 + any(pictures.find(cell) is not None for cell in cells) for _, cells in rows if len(cells) > 1)

    try:
        text = path.read_text("utf-8-sig")
        rows = cut(text, max(_DELIMITERS, key=names_found))
    except (UnicodeDecodeError, csv.Error) as error:
        raise DataError(f"{path} cannot be read as a table: {error}. Save it as CSV UTF-8.") from error
    width = max((len(cells) for _, cells in rows), default=0)
    return [(line, cells + [""] * (width - len(cells))) for line, cells in rows]


def _file_column(rows: list[Row], pictures: PictureIndex) -> int | None:
    """Row numbers and numeric labels may also fit files such as 3.png, so names that are more than numbers win."""

    def fit(column: int) -> tuple[int, int, int, bool]:
        found = {cells[column] for _, cells in rows if pictures.find(cells[column]) is not None}
        headings = [_heading(cells[column]) for _, cells in rows[:5]] if found else []
        headed = 2 if any(map(_FILE_HEADING.search, headings)) else int("id" in headings or "name" in headings)
        return sum(not _NUMBER.fullmatch(cell) for cell in found), headed, len(found), bool(rows[0][1][column])

    best = max(range(len(rows[0][1])), key=fit, default=None) if rows else None
    return best if best is not None and fit(best)[2] else None


def _split_header(rows: list[Row], file_column: int, pictures: PictureIndex) -> tuple[list[str], list[Row]]:
    """A title may stand above the header, and there may be no header."""
    first = next(place for place, (_, cells) in enumerate(rows) if pictures.find(cells[file_column]) is not None)
    known = [place for place in range(first) if any(_heading(cell) in _LABEL_HEADINGS for cell in rows[place][1])]
    wide = [place for place in range(first) if sum(map(bool, rows[place][1])) >= sum(map(bool, rows[first][1]))]
    if not known + wide:
        return [""] * len(rows[0][1]), rows[first:]
    place = known[-1] if known else wide[0]
    return rows[place][1], rows[place + 1 :]


def _heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _labels(path: Path, header: list[str], headings: list[str], others: list[int], rows: list[Row]) -> list[str] | None:
    def column(place: int) -> list[str]:
        cells = ("" if _FAILED_FORMULA.fullmatch(cells[place]) else cells[place] for _, cells in rows)
        return [re.sub(r"^(\d+)[.,]0{1,2}$", r"\1", cell) for cell in cells]

    for name in _LABEL_HEADINGS:
        if places := [place for place in others if headings[place] == name]:
            return column(places[0])
    # In any other table, a second column may hold a patient's name, and columns of 0 and 1 anything.
    if not may_be_for_labels(path):
        return None
    if len(others) == 1:
        repeats = len(set(column(others[0]))) <= len(rows) / 2
        return column(others[0]) if repeats or is_meant_for_labels(path) else None
    marks = [[_MARKS.get(cell.casefold(), 2) for cell in row] for row in zip(*map(column, others), strict=True)]
    if others and all(sum(row) <= 1 for row in marks):
        return [header[others[row.index(1)]] if 1 in row else "" for row in marks]
    if is_meant_for_labels(path):
        raise DataError(f"It is not clear which column of {path} holds the classes. Give it the heading `label`.")
    return None


def _parts(path: str) -> list[str]:
    """A spreadsheet drops the zeros in front of a number, and Windows ignores letter case."""
    parts = unicodedata.normalize("NFC", path).casefold().replace("\\", "/").split("/")[-_PATH_PARTS:]
    return [part.lstrip("0") or "0" if part.isdecimal() else part for part in parts]


def _endings(parts: list[str]) -> list[str]:
    """The longest first."""
    return ["/".join(parts[start:]) for start in range(len(parts))]
