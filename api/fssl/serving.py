"""A federation's server, from Python."""

import threading
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fssl.arguments import as_settings
from fssl_server.settings import server_settings
from fssl_server.storage.records import RoundRecord
from fssl_server.storage.run_folder import RunFolder
from fssl_server.transport import serve as transport


@dataclass(frozen=True)
class ServerResult:
    """What a server has done."""

    finished: bool
    """False if it was stopped before its last round."""
    model: Path
    """The newest global model, for `load_encoder`."""
    rounds: list[RoundRecord]
    """The lines of rounds.jsonl, each with its `verdicts`."""


class Server:
    """A server in a thread of its own. It starts at once, and stops at the end of a `with` block.

    Args:
        settings: Any setting of `fssl-server` by its dotted key, such as `{"training.epochs": 2}`.
        change_settings: Resume although the settings differ from the run's.
        **named: Top-level settings, such as `run_dir`, `listen`, `rounds` and `tls`, and `inspection_data`. Each of
            `defense`, `task` and `encoder` may be a name, `FILE.py:Name`, or the plug-in itself.

    Raises:
        FsslError: The settings or the data are wrong, the port is taken, or the run folder holds another run.

    Example:
        >>> import fssl
        >>> with fssl.Server(listen="127.0.0.1:0", defense="fedavg", min_clients=1, rounds=1) as server:
        ...     encoder = fssl.Client(server.address).run()
        ...     server.wait().finished
        True
    """

    address: str
    """HOST:PORT, with the port that it got."""

    def __init__(
        self, *, settings: Mapping[str, Any] | None = None, change_settings: bool = False, **named: Any
    ) -> None:
        given = server_settings(as_settings(named, settings))
        # The program around it may change its working folder meanwhile.
        paths = {"run_dir": given.run_dir.absolute(), "tls": given.tls and given.tls.absolute()}
        self._settings, self._stop = given.model_copy(update=paths), threading.Event()
        listening: Future[Any] = Future()
        # A notebook's own thread already has an event loop.
        thread = ThreadPoolExecutor(1)
        self._work = thread.submit(transport.serve, self._settings, change_settings, self._stop, listening.set_result)
        thread.shutdown(wait=False)
        try:
            wait([listening, self._work], return_when=FIRST_COMPLETED)
        except KeyboardInterrupt:
            self._stop.set()
            raise
        if not listening.done():
            self._work.result()
        self.address = listening.result()

    def wait(self) -> ServerResult:
        """Until the run has finished and its clients have left. Raises a FsslError if a round failed."""
        finished, folder = self._work.result(), RunFolder(self._settings.run_dir)
        return ServerResult(finished, folder.newest_model, folder.records())

    def stop(self) -> ServerResult:
        """Nothing is lost: a server with the same settings resumes the run."""
        self._stop.set()
        return self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def serve(*, settings: Mapping[str, Any] | None = None, change_settings: bool = False, **named: Any) -> ServerResult:
    """Runs a server until its run has finished, in any thread.

    Args:
        settings, change_settings, **named: As for `Server`.

    Raises:
        FsslError: As for `Server`, or a round failed.

    Example:
        >>> import fssl, threading
        >>> site = threading.Thread(target=fssl.Client("127.0.0.1:50051").run)
        >>> site.start()
        >>> result = fssl.serve(listen="127.0.0.1:50051", defense="fedavg", min_clients=1, rounds=1)
        >>> site.join()
        >>> [verdict.accepted for verdict in result.rounds[0].verdicts]
        [True]
    """
    with Server(settings=settings, change_settings=change_settings, **named) as server:
        return server.wait()
