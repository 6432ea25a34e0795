"""A real Flower deployment."""

import socket
from contextlib import ExitStack, contextmanager, suppress

import psutil

from tests.support.parties import free_address, wait_until
from tests.support.peers import FLOWER, environment


@contextmanager
def _running(home, name, program, *arguments):
    (home / name).mkdir()
    with (home / name / "log").open("w") as log:
        command = [FLOWER / "bin" / program, "--insecure", *arguments]
        process = psutil.Popen(command, env=environment(FLOWER, home / name), stdout=log, stderr=log, cwd=home)
    try:
        yield
    finally:
        for each in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


@contextmanager
def deployment(home, node_configs):
    """A SuperLink and its SuperNodes on loopback, which `flwr run` knows as `here`."""
    link = free_address()
    (home / "config.toml").write_text(
        f'[superlink]\ndefault = "here"\n[superlink.here]\naddress = "{link}"\ninsecure = true\n'
    )
    with ExitStack() as stack:
        port = ["--port", link.partition(":")[2]]
        stack.enter_context(
            _running(home, "link", "flower-superlink", *port, "--disable-runtime-dependency-installation")
        )
        wait_until(lambda: _listens(link))
        for number, config in enumerate(node_configs):
            own = ["--port", free_address().partition(":")[2], "--node-config", config]
            stack.enter_context(_running(home, f"node-{number}", "flower-supernode", "--superlink", link, *own))
        yield


def _listens(address):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", int(address.partition(":")[2])))
