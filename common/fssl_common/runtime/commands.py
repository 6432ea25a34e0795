"""What the three commands share. It imports only click, so that --help is instant."""

import atexit
import gc
import os
import signal
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from fssl_common.errors import FsslError
from fssl_common.runtime.logs import printable

DEFAULT_ADDRESS = "127.0.0.1:50051"
DEFAULT_RUN_DIR = "runs/server"
HELP_OPTIONS = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)

device_option = click.option(
    "--device", metavar="auto|cpu|cuda|cuda:N", help="Default: auto, a GPU where there is one."
)
config_option = click.option("--config", type=FILE, help="Settings as TOML. Flags win over the file.")
set_option = click.option(
    "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Any setting; may be repeated."
)
plugin_option = click.option(
    "--plugin", "plugins", multiple=True, metavar="FILE.py:NAME", help="A task or an encoder that is not installed."
)
tls_option = click.option("--tls", type=FOLDER, help="This party's folder from `fssl certs`.")
insecure_option = click.option("--insecure", is_flag=True, default=None, help="Allow plain text beyond this machine.")


@contextmanager
def _interruptible() -> Iterator[None]:
    """PyTorch turns an interrupt inside some calls into another error, so any error after a signal is that signal."""
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    for number in (signal.SIGTERM, signal.SIGINT):  # A shell starts background jobs with SIGINT ignored.
        signal.signal(number, interrupt)
    try:
        yield
    except Exception as error:
        if interrupted:
            raise KeyboardInterrupt from error
        raise


class Command(click.Command):
    """Turns what a user can mend into one message and an exit code. SIGTERM acts as Ctrl-C."""

    def invoke(self, ctx: click.Context) -> Any:
        # gRPC's core would print a line for every failed handshake; we explain those ourselves.
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        # Full collections go through all of PyTorch's objects, again and again as it loads, and at the exit.
        gc.set_threshold(*gc.get_threshold()[:2], 1000)
        atexit.register(gc.freeze)
        try:
            with _interruptible():
                return super().invoke(ctx)
        except KeyboardInterrupt:
            click.echo("Stopped.", err=True)
            ctx.exit(130)
        except BrokenPipeError:
            raise
        except (FsslError, OSError) as error:
            message = str(error)
            if isinstance(error, OSError) and error.filename:
                message = f"{error.filename}: {error.strerror}."
            click.echo("Error: " + "\n".join(map(printable, message.splitlines())), err=True)
            ctx.exit(getattr(error, "exit_code", 1))


class Group(click.Group):
    command_class = Command
    group_class = type


def gather_settings(config: Path | None, flags: Mapping[str, Any], assignments: Iterable[str]) -> dict[str, Any]:
    """The file, then the flags (by dotted key), then --set."""
    from fssl_common.settings.layers import merge, nest, parse_assignments, read_toml

    return merge(read_toml(config) if config else {}, nest(flags), parse_assignments(assignments))
