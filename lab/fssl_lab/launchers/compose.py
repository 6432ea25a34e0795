"""An experiment as a Docker Compose test bed: a container for each party, under mutual TLS."""

import os
import shutil
from pathlib import Path
from typing import Any, TypeVar

import yaml

from fssl_common import registry
from fssl_common.errors import RunFolderError, SettingsError
from fssl_common.settings.base import Settings
from fssl_common.settings.definition import plugin_names
from fssl_common.settings.layers import map_values, merge, write_toml
from fssl_lab.display import Display
from fssl_lab.experiment.parties import SERVER, attack_parties
from fssl_lab.experiment.runner import prepare
from fssl_lab.experiment.settings import Experiment
from fssl_lab.experiment.setup import Setup
from fssl_server.operator.certificates import Authority

HOME = "/srv/fssl"
PORT = 50051
IMAGE_USER = 10001
RUN = "run"

Party = TypeVar("Party", bound=Settings)


def write_compose_bed(experiment: Experiment, out: Path, display: Display) -> None:
    """Pre-training happens here, from the cache; the containers run the rounds with the attack."""
    if any(path.is_file() for path in out.rglob("*")):
        raise RunFolderError(f"{out} is not empty. Give another --out.")
    if objects := [name for name in plugin_names(experiment).values() if name in registry.own]:
        raise SettingsError(f"A container cannot get {objects[0]} from this process. Give it as FILE.py:Name.")
    setup, parties = Setup(experiment), out.absolute() / "parties"
    out.mkdir(mode=0o700, parents=True, exist_ok=True)
    (out / RUN).mkdir(exist_ok=True)
    bed = attack_parties(setup, out / RUN, parties, prepare(setup, out / RUN, display))
    authority = Authority.create(out / "certs")
    authority.add("operator", "operator")
    # The containers write to these folders, so they run as their owner, unless that is root.
    user = (os.getuid(), os.getgid()) if os.getuid() else (IMAGE_USER, IMAGE_USER)

    shutil.move(authority.certify_server([SERVER]), parties / SERVER / "tls")
    # No monitor runs beside these containers to clear recordings away.
    recording = bed.server.model_copy(update={"record_uploads": experiment.record_uploads})
    server = _in_container(recording, parties / SERVER, listen=f"0.0.0.0:{PORT}", run_dir=f"{HOME}/{RUN}")
    write_toml(parties / SERVER / "settings.toml", server)
    services = {SERVER: _service(SERVER, "fssl-server", user)}
    services[SERVER]["volumes"].append(f"./{RUN}:{HOME}/{RUN}")
    for client in bed.clients:
        home = parties / client.id
        shutil.move(authority.add("client", client.id), home / "tls")
        write_toml(home / "settings.toml", _in_container(client, home, server=f"{SERVER}:{PORT}"))
        services[client.id] = _service(client.id, "fssl-client", user)
        services[client.id]["depends_on"] = {SERVER: {"condition": "service_healthy"}}
    if not os.getuid():
        for path in (*parties.rglob("*"), out / RUN, *(out / RUN).iterdir()):
            os.chown(path, *user)

    gpu = {"resources": {"reservations": {"devices": [{"driver": "nvidia", "count": 1, "capabilities": ["gpu"]}]}}}
    on_gpu = {name: {"image": "fssl:cuda", "deploy": gpu} for name in services}
    for name, content in {"compose.yaml": services, "compose.gpu.yaml": on_gpu}.items():
        (out / name).write_text(yaml.safe_dump({"services": content}, sort_keys=False))


def _in_container(settings: Party, home: Path, **changes: Any) -> Party:
    def moved(value: Any) -> Any:
        if isinstance(value, str) and (plugin := registry.file_of(value)):
            value = f"{shutil.copy(plugin, home)}:{registry.bare(value)}"
        is_ours = isinstance(value, str) and value.startswith(f"{home}/")
        return f"{HOME}/party/{Path(value).relative_to(home)}" if is_ours else value

    values = map_values(moved, settings.model_dump(mode="json"))
    return type(settings).model_validate(merge(values, changes, {"tls": f"{HOME}/party/tls"}))


def _service(name: str, command: str, user: tuple[int, int]) -> dict[str, Any]:
    return {
        "image": "fssl:cpu",
        "pull_policy": "never",  # Built from deploy/Dockerfile. A registry's image of that name is a stranger's.
        "user": f"{user[0]}:{user[1]}",
        "command": [command, "--config", f"{HOME}/party/settings.toml"],
        "volumes": [f"./parties/{name}:{HOME}/party"],
        "environment": {"no_proxy": SERVER},  # Docker passes its user's proxy on.
        "restart": "on-failure:5",
        "healthcheck": {
            "test": ["CMD", "fssl", "status", "--server", f"{SERVER}:{PORT}", "--tls", f"{HOME}/party/tls"],
            "interval": "5s" if name == SERVER else "60s",
            "start_period": "120s",
        },
    }
