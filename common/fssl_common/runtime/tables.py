"""Tables for terminals. Cells are plain text, never markup."""

import shutil
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fssl_common.runtime.logs import printable

WIDTH_IN_FILES = 200
NARROWEST_TEXT = 40


def render_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Only the headings and the last column wrap, so a narrow terminal cuts no name or number."""
    cells = [[printable("" if cell is None else str(cell)) for cell in row] for row in (headings, *rows)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    widths = [max(map(len, [*heading.split(), *column]), default=0) for heading, *column in zip(*cells, strict=True)]
    for heading, fixed in zip(cells[0], [*widths[:-1], None], strict=True):
        table.add_column(Text(heading), width=fixed, overflow="fold")
    for row in cells[1:]:
        table.add_row(*map(Text, row))
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else WIDTH_IN_FILES
    console = Console(
        width=max(width, sum(widths[:-1]) + 2 * len(widths) + min(widths[-1], NARROWEST_TEXT)), color_system=None
    )
    with console.capture() as capture:
        console.print(table)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
