"""Tables for terminals. Cells are plain text, never markup."""

import shutil
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fssl_common.logs import printable

WIDTH_IN_FILES = 200


def render_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """In a narrow terminal, cells wrap between words: a name or a number is never cut."""
    cells = [[printable("" if cell is None else str(cell)) for cell in row] for row in (headings, *rows)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in zip(*cells, strict=True):
        table.add_column(Text(column[0]), min_width=max(map(len, " ".join(column).split()), default=0))
    for row in cells[1:]:
        table.add_row(*map(Text, row))
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else WIDTH_IN_FILES
    console = Console(width=width, color_system=None)
    with console.capture() as capture:
        console.print(table, crop=False)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
