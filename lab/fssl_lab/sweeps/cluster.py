"""A sweep's runs as tasks on a Ray cluster. Models and results travel through Ray, so no disk is shared.

Each node needs fssl installed, and the data under the same name or path.
"""

import io
import logging
import os
import shutil
import zipfile
from collections.abc import Sequence
from pathlib import Path

from fssl_common.errors import LinkError, SettingsError
from fssl_common.runtime import allocator
from fssl_common.runtime.files import cache_folder
from fssl_lab.display import Display
from fssl_lab.experiment.pretraining import pretrained, pretraining_key
from fssl_lab.experiment.runner import run_experiment
from fssl_lab.experiment.settings import Experiment
from fssl_lab.experiment.setup import Setup
from fssl_lab.launchers.plugins import pack_plugins, unpack_plugins
from fssl_lab.sweeps.local import Endings
from fssl_lab.sweeps.results import Work
from fssl_server.storage.run_folder import RunFolder


def run_on_ray(todo: Sequence[Work], runs: Path, address: str, cpus: int, gpus: float) -> Endings:
    if not gpus and any(work.device == "cuda" for work in todo):
        # Ray lets a task see GPUs that it has not asked for, and all such tasks would take the first.
        raise SettingsError("A run on a GPU must ask Ray for one. Add --gpus 1.")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
    except ImportError as error:
        raise SettingsError("--ray needs the ray extra. In fssl's source folder: pip install '.[ray]'") from error
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise LinkError(f"No Ray cluster at {address}: {error}") from error
    try:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        if not any(node.get("CPU", 0) >= cpus and node.get("GPU", 0) >= gpus for node in nodes):
            raise SettingsError(f"No node of the cluster has {cpus} CPUs and {gpus:g} GPUs.")
        # A worker that has used a GPU keeps its memory, and its choice of GPU, for the next task.
        remote = ray.remote(num_cpus=cpus, num_gpus=gpus, max_calls=1 if gpus else 0)
        pretrain, run = remote(_pretrain), remote(_run)
        starts, tasks = {}, {}
        for work in todo:
            experiment = work.runnable.model_copy(update={"workers": max(1, cpus // work.runnable.threads)})
            group = pretraining_key(work.experiment, work.files, work.device)
            if group not in starts:
                starts[group] = pretrain.remote(experiment, pack_plugins(experiment))
            tasks[run.remote(experiment, pack_plugins(experiment), work.key, starts[group])] = work
        while tasks:
            (task,), _ = ray.wait(list(tasks))
            work, failure = tasks.pop(task), None
            try:
                _unpack(ray.get(task), runs / work.key)
            except ray.exceptions.RayError as error:
                failure = " ".join(str(getattr(error, "cause", error)).split())[:500]
            yield work, failure
    finally:
        ray.shutdown()


def _pretrain(experiment: Experiment, plugins: bytes) -> bytes:
    unpack_plugins(plugins)
    allocator.reuse_freed_memory()
    return _pack(pretrained(Setup(experiment), Display(quiet=True)).path)


def _run(experiment: Experiment, plugins: bytes, key: str, start: bytes) -> bytes:
    """The folder outlives a failure, so a run that lands on this node again resumes."""
    unpack_plugins(plugins)
    allocator.reuse_freed_memory()
    home = cache_folder() / "cluster-runs" / key
    _unpack(start, home / "start")
    run_experiment(experiment, home / "run", Display(quiet=True), RunFolder(home / "start"))
    packed = _pack(home / "run")
    shutil.rmtree(home)
    return packed


def _pack(folder: Path) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in folder.rglob("*"):
            archive.write(path, path.relative_to(folder))
    return buffer.getvalue()


def _unpack(packed: bytes, folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        archive.extractall(folder)
