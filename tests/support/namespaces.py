"""Runs a compose file's own commands without Docker: a network and a mount namespace for each service.

It shows that the commands, names, certificates and volumes fit together. It does not run the image,
nor the file's `user` and `restart`.
"""

import os
import re
import shlex
import subprocess

import yaml

from tests.support.parties import BIN, wait_until


def namespaces_work():
    probe = "ip link add v0 type veth peer name v1 && ip link add hub type bridge && mount -t tmpfs none /srv"
    return subprocess.run(["sh", "-c", f"unshare --net --mount sh -c '{probe}'"], capture_output=True).returncode == 0


def read_services(file, variables):
    text = re.sub(r"\$\{(\w+):-(.*?)\}", lambda match: variables.get(match[1], match[2]), file.read_text())
    return yaml.safe_load(text)["services"]


class Hosts:
    def __init__(self, file, folder, variables=None):
        self.services, self.folder = read_services(file, variables or {}), folder
        self._base, self._processes = file.parent, {}
        self._spaces = {name: f"fssl-{os.getpid()}-{name}" for name in (*self.services, "switch")}

    def __enter__(self):
        self.folder.mkdir(exist_ok=True)
        for space in self._spaces.values():
            subprocess.run(["ip", "netns", "add", space], check=True)
        self._ip("switch", "link add hub up type bridge")
        hosts = ["127.0.0.1 localhost"]
        for number, (name, service) in enumerate(self.services.items(), 1):
            self._ip(name, "link set lo up")
            if service.get("network_mode") != "none":
                self._ip(
                    "switch",
                    f"link add port{number} up master hub type veth peer eth0 netns {self._spaces[name]}",
                )
                self._ip(name, f"address add 10.77.0.{number}/24 dev eth0")
                self.link(name, "up")
                hosts.append(f"10.77.0.{number} {name}")
        (self.folder / "hosts").write_text("\n".join(hosts) + "\n")
        return self

    def __exit__(self, *_):
        for process in self._processes.values():
            process.kill()
            process.wait()
        for space in self._spaces.values():
            subprocess.run(["ip", "netns", "delete", space], check=False)

    def link(self, name, state):
        self._ip(name, f"link set eth0 {state}")

    def volume(self, source):
        path = self._base / source if source.startswith(".") else self.folder / "volumes" / source
        path.mkdir(parents=True, exist_ok=True)
        return path

    def up(self):
        """In the file's order, keeping to each `depends_on`."""
        met = set()
        for name, service in self.services.items():
            for other, need in service.get("depends_on", {}).items():
                if other in met:
                    continue
                if need["condition"] == "service_healthy":
                    wait_until(lambda other=other: self.is_healthy(other))
                else:
                    self.ends(other)
                met.add(other)
            if "profiles" not in service:
                with (self.folder / f"{name}.log").open("w") as log:
                    self._processes[name] = subprocess.Popen(self._inside(name), stdout=log, stderr=log)

    def run(self, name, command=None):
        return subprocess.run(self._inside(name, command), capture_output=True, text=True)

    def is_healthy(self, name):
        assert self._processes[name].poll() is None, self.log(name)
        return self.run(name, self.services[name]["healthcheck"]["test"][1:]).returncode == 0

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def ends(self, *names):
        for name in names or self._processes:
            assert self._processes[name].wait(400) == 0, self.log(name)

    def _ip(self, name, command):
        subprocess.run(["ip", "-n", self._spaces[name], *command.split()], check=True)

    def _inside(self, name, command=None):
        service = self.services[name]
        command = command or service["command"]
        steps = [
            ["mount", "-t", "tmpfs", "none", "/srv"],
            ["mount", "--bind", self.folder / "hosts", "/etc/hosts"],
        ]
        for source, target, *mode in (volume.split(":") for volume in service["volumes"]):
            steps += [
                ["mkdir", "-p", target],
                ["mount", "-o", ",".join(["bind", *mode]), self.volume(source), target],
            ]
        words = shlex.split(command) if isinstance(command, str) else command
        steps += [["cd", "/srv/fssl"], ["exec", "env", f"PATH={BIN}:{os.environ['PATH']}", *words]]
        script = " && ".join(shlex.join(map(str, step)) for step in steps)
        return ["ip", "netns", "exec", self._spaces[name], "unshare", "--mount", "sh", "-c", script]
