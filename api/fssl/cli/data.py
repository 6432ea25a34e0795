"""The command that shows what the model will see of a data set."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from fssl.cli.operations import json_option
from fssl_common.runtime import commands
from fssl_common.runtime.logs import printable, start_logging

log = logging.getLogger(__name__)

CLASSES_IN_THE_TABLE = 50


@click.command(cls=commands.Command)
@click.argument("source", metavar="PATH")
@click.option(
    "--size", type=click.IntRange(1, 1024), metavar="N", help="The side of the model's pictures. Default: 32."
)
@click.option(
    "--save",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.npz",
    help="Save every picture as `x` and `y`, in the order of class and name.",
)
@click.option("--window", type=(float, float), metavar="LOW HIGH", help="Try these values for model.window.")
@json_option
def data(source: str, size: int | None, save: Path | None, window: tuple[float, float] | None, as_json: bool) -> None:
    """Check pictures, and show what the model will see of them.

    PATH is a folder, an .npz file, one volume, or the name of a public data set. A contact sheet is written into
    the current folder.
    """
    from fssl_common.data import exports
    from fssl_common.data.sources import open_data
    from fssl_common.data.survey import every_picture, survey
    from fssl_common.settings.base import validate
    from fssl_common.settings.plan import ModelSettings

    start_logging("text")
    model = validate(ModelSettings, {"window": window}, "model.")
    size = size or model.image_size
    if save:
        exports.check_target(save, Path(source).expanduser())
    opened = open_data(source, model.window)
    report, pictures = survey(opened, size), every_picture(opened)
    for warning in report["warnings"][len(opened.findings.warnings) :]:  # The others are logged already.
        log.warning("%s", warning)
    if save:
        exports.save_pictures(save, pictures, opened.classes, size)
    report |= {"saved": save and str(save), "contact_sheet": None}
    try:
        report["contact_sheet"] = str(exports.save_contact_sheet(Path.cwd(), pictures, opened.classes, size))
    except OSError as error:
        log.warning("No contact sheet can be written into the current folder: %s.", error.strerror)
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(_in_words(report)))


def _in_words(report: dict[str, Any]) -> Iterator[str]:
    from fssl_common.runtime.tables import render_table

    splits, classes, pixels = report["splits"].values(), report["classes"], report["pixels"]
    yield f"{printable(report['name'])} holds {report['pictures']} pictures in {len(classes)} classes.\n"
    rows = [[printable(name), *(s["classes"][name] for s in splits)] for name in classes[:CLASSES_IN_THE_TABLE]]
    if rest := classes[CLASSES_IN_THE_TABLE:]:
        rows.append([f"({len(rest)} more)", *(sum(s["classes"][name] for name in rest) for s in splits)])
    if any(split["unlabelled"] for split in splits):
        rows.append(["(no class)", *(split["unlabelled"] for split in splits)])
    rows.append(["(all)", *(split["pictures"] for split in splits)])
    yield render_table(["class", *report["splits"]], [list(map(str, row)) for row in rows]) + "\n"
    for table in report["label_tables"]:
        yield f"The classes come from {printable(table)}."
    for kind, scale in report["scales"].items():
        found = "" if scale["values"] is None else " run from {:g} to {:g}, and".format(*scale["values"])
        yield "The {}{} are shown from {:g} (black) to {:g} (white).".format(kind, found, *scale["window"])
    if not report["scales"]:
        yield "No scale is needed: the pictures have 8 bits, or their files give a window."
    yield (
        f"The model sees {report['size']} x {report['size']} pixels with levels from {pixels['darkest']} "
        f"to {pixels['brightest']}, and {pixels['mean']} on average."
    )
    for reason, count in report["skipped"].items():
        yield f"Skipped {count} x {printable(reason)}."
    if report["saved"]:
        yield f"The pictures are saved in {printable(report['saved'])}."
    if report["contact_sheet"]:
        yield f"The contact sheet is {printable(report['contact_sheet'])}."
