"""Tables for terminals. Cells are plain text, never markup."""

import shutil
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fssl_common.logs import printable


def render_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable("" if cell is None else str(cell))) for cell in row))
    console = Console(width=shutil.get_terminal_size((160, 24)).columns, color_system=None)
    with console.capture() as capture:
        console.print(table)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
