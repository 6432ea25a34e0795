"""Commands that look at models and rounds after the fact."""

import json
from pathlib import Path
from typing import Any

import click

from fssl.cli.operations import json_option
from fssl_common.runtime import commands
from fssl_common.runtime.logs import start_logging

_EXISTING = click.Path(exists=True, path_type=Path)
_EXISTING_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command(cls=commands.Command)
@click.argument("model", type=click.Path(path_type=Path))
@click.option("--data", metavar="NAME|PATH", help="Labelled images; they need not be the training data.")
@click.option(
    "--classifier",
    "classifiers",
    type=click.Choice(["knn", "linear", "mlp", "head"]),
    multiple=True,
    help="May be repeated. `head` is a supervised model's own label layer. Default: knn and linear.",
)
@click.option("--trigger", metavar="NAME|text:WORD|FILE", help="Any of an attack's. Default: single.")
@click.option("--target", metavar="CLASS", help="Also measure attack success for this class.")
@click.option("--neighbours", type=int, help="The k of kNN. Default: 200.")
@click.option("--epochs", type=int, help="Default: 50 for linear, 200 for mlp.")
@commands.plugin_option
@commands.device_option
@commands.set_option
@json_option
def evaluate(model: Path, assignments: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Measure accuracy and attack success of classifiers on a frozen encoder.

    MODEL is a file, a run folder or a hub's name. An experiment's folder supplies its data, trigger and target.
    For a file that fssl did not write, name its architecture: --set model.encoder=timm:NAME.
    """
    from fssl_common.runtime.tables import percent, render_table
    from fssl_lab.measure import downstream

    start_logging("text")
    flags = {flag: None if value == () else value for flag, value in flags.items()}
    given = commands.gather_settings(None, flags, assignments)
    scores = downstream.evaluate(model, downstream.evaluation_settings(model, given))
    if as_json:
        click.echo(json.dumps({name: score.model_dump() for name, score in scores.items()}, indent=2))
    else:
        rows = [(name, *map(percent, (s.accuracy, s.asr, s.asr_nontarget))) for name, s in scores.items()]
        click.echo(render_table(["classifier", "accuracy", "attack success", "without the target class"], rows))


@click.command(cls=commands.Command)
@click.argument("source", metavar="RUN_DIR|MODEL", type=_EXISTING)
@click.argument("uploads", type=_EXISTING_FOLDER, required=False)
@click.option("--round", "number", type=int, help="Of RUN_DIR. Default: the last recorded one.")
@click.option("--defense", metavar="NAME|FILE.py:NAME", help="Default: the run's, or sentry.")
@click.option("--inspection-data", metavar="PATH|NAME|noise", help="Default: the run's own images.")
@click.option("--evidence", type=commands.FOLDER, help="Save the triggers that the defense recovers here.")
@commands.plugin_option
@commands.device_option
@commands.set_option
@json_option
def inspect(
    source: Path,
    uploads: Path | None,
    number: int | None,
    assignments: tuple[str, ...],
    as_json: bool,
    **flags: Any,
) -> None:
    """Run any defense offline, and print its verdicts. The run is not changed.

    Give a run folder that was made with --set record_uploads=true, or a global MODEL and a folder of UPLOADS.
    For files that fssl did not write, name their architecture: --set model.encoder=timm:NAME.
    """
    if source.is_dir() == (uploads is not None):
        raise click.UsageError("Give a run folder alone, or a model file and a folder of uploads.")

    from fssl_server.operator.inspect import inspect_case, loose_case, recorded_case
    from fssl_server.storage.records import verdict_table
    from fssl_server.storage.run_folder import RunFolder

    start_logging("text")
    dotted = {
        "defense.name": flags["defense"],
        "inspection.data": flags["inspection_data"],
        "device": flags["device"],
        "plugins": flags["plugins"] or None,
    }
    given = commands.gather_settings(None, dotted, assignments)
    case = loose_case(source, uploads, given) if uploads else recorded_case(RunFolder(source), number, given)
    result = inspect_case(case, flags["evidence"])
    if as_json:
        click.echo(result.model_dump_json(indent=2))
        return
    click.echo(f"{result.defense} on round {result.round}\n{verdict_table(result.verdicts, result.refusals)}")
    if result.model_kept:
        click.echo(f"The model would stay as it is: {result.model_kept}.")


@click.command(cls=commands.Command)
@click.argument("model", type=_EXISTING)
@click.option("--format", "form", type=click.Choice(["timm", "torchvision", "onnx"]), required=True)
@click.option("--out", type=click.Path(path_type=Path), required=True, help="A new file, or for timm a new folder.")
@click.option("--plugin", metavar="FILE.py:NAME", help="The encoder, if it is not installed.")
def export(model: Path, form: str, out: Path, plugin: str | None) -> None:
    """Write an encoder so that it loads without fssl. MODEL is a saved encoder, a run's model or a run folder."""
    from fssl_common.models.checkpoints import weights_file
    from fssl_common.models.export import export
    from fssl_common.models.files import load_encoder

    click.echo(export(load_encoder(weights_file(model), plugin), form, out))
