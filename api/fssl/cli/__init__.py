"""The fssl command. Its parts import what is heavy only when they run."""

import click

from fssl.cli import analysis, certs, data, experiments, operations, scanning, sweeps
from fssl_common.runtime import commands


@click.group("fssl", cls=commands.Group, context_settings=commands.HELP_OPTIONS)
@click.version_option(package_name="fssl")
def main() -> None:
    """Set backdoor attacks against defenses in federated self-supervised learning, and look after a server."""


for command in (
    experiments.demo,
    experiments.run,
    experiments.compose,
    experiments.score,
    experiments.check_gpu,
    sweeps.sweep,
    sweeps.report,
    data.data,
    analysis.evaluate,
    analysis.export,
    analysis.inspect,
    scanning.scan,
    scanning.repair,
    operations.status,
    operations.explain,
    operations.rollback,
    operations.mend,
    operations.list_,
    certs.certs,
):
    main.add_command(command)
