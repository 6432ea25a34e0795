"""Commands for many experiments at once, and for showing them."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from fssl_common.runtime import commands
from fssl_common.runtime.logs import start_logging


@click.command(cls=commands.Command)
@click.argument("source", metavar="NAME|FILE")
@click.option("--out", type=commands.FOLDER, default="runs/sweeps", show_default=True, help="Sweeps here share runs.")
@click.option("--preset", metavar="PRESET|FILE", help="What every run starts from, such as cpu or paper.")
@click.option("--data", "copies", multiple=True, metavar="NAME=PATH", help="A local copy of a named data set.")
@click.option("--seed", "seeds", type=int, multiple=True, help="In place of the file's seeds; may be repeated.")
@click.option("--only", multiple=True, metavar="LABEL", help="Narrow the axis with this label; may be repeated.")
@click.option("--results", type=commands.FOLDER, help="Finished runs' figures. Default: results/ in --out.")
@click.option("--jobs", type=click.IntRange(1), help="Local runs at a time. Default: one a core, or one a GPU.")
@click.option("--ray", "ray_address", metavar="ADDRESS", help="Run on the Ray cluster at HOST:PORT, or `auto`.")
@click.option("--cpus", type=click.IntRange(1), default=1, show_default=True, help="That a run asks Ray for.")
@click.option("--gpus", type=click.FloatRange(0), default=0, show_default=True, help="That a run asks Ray for.")
@click.option("--dry-run", is_flag=True, help="List the runs, and which are done.")
@commands.set_option
def sweep(source: str, out: Path, copies: tuple[str, ...], assignments: tuple[str, ...], **flags: Any) -> None:
    """Run a grid of experiments and seeds. `fssl list sweeps` shows those of the paper.

    The same command skips finished runs, resumes interrupted ones, and tries failed ones again.
    """
    from fssl_common.runtime.tables import render_table
    from fssl_common.settings.layers import nest, parse_assignments
    from fssl_lab.sweeps.grid import read_sweep

    paths = {name: path for name, _, path in (copy.partition("=") for copy in copies)}
    if not all(paths.values()):
        raise click.UsageError("--data takes NAME=PATH, such as cifar10=/data/cifar10.")
    start_logging("text")
    file = read_sweep(source, nest({"preset": flags["preset"], "seeds": flags["seeds"] or None}))

    from fssl_common.runtime.devices import usable_devices
    from fssl_lab.display import Display
    from fssl_lab.sweeps.cluster import run_on_ray
    from fssl_lab.sweeps.local import run_locally
    from fssl_lab.sweeps.sweep import Sweep

    device = ("cuda" if flags["gpus"] else "cpu") if flags["ray_address"] else usable_devices("auto")[0].type
    grid = Sweep(
        file, parse_assignments(assignments), flags["only"], paths, flags["results"] or out / "results", device
    )
    if flags["dry_run"]:
        rows = [(*e.labels, e.seed, e.key, "done" if e.result else "to run") for e in grid.state().entries]
        click.echo(f"{render_table([*file.axes, 'seed', 'folder', 'state'], rows)}\n\n{len(grid.todo())} to run.")
        return
    execute = partial(run_locally, jobs=flags["jobs"])
    if flags["ray_address"]:
        execute = partial(run_on_ray, address=flags["ray_address"], cpus=flags["cpus"], gpus=flags["gpus"])
    grid.run(Path(source).stem, out, execute, Display())
    click.echo(grid.state().text())
    grid.check_none_failed()


@click.command(cls=commands.Command)
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--out", type=commands.FOLDER, help="Default: report/ in DIR.")
def report(folder: Path, out: Path | None) -> None:
    """Turn an experiment, a server's run folder or a folder of sweeps into one HTML page, with CSV and Markdown."""
    from fssl_lab.report import write_report

    click.echo(write_report(folder, out or folder / "report"))
