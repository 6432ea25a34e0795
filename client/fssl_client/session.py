"""The client process: joins, trains when asked, and saves the finished encoder."""

import json
import logging
import os
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from fssl_client.attacks.base import checked_attack
from fssl_client.connection import Connection, Refused, TaskOver
from fssl_client.job import Trainer, train_honestly
from fssl_client.participant import Participant
from fssl_client.settings import ClientSettings
from fssl_common import registry
from fssl_common.data.sources import existing_path
from fssl_common.errors import LinkError, SettingsError
from fssl_common.models.files import save_encoder
from fssl_common.models.weights import Weights
from fssl_common.runtime import devices
from fssl_common.runtime.limits import usable_cores
from fssl_common.settings.plan import DATA_SET_NAMES, Plan, foreign_plan
from fssl_common.wire import federation_pb2 as pb
from fssl_common.wire.addresses import check_transport, is_loopback, split_address
from fssl_common.wire.tls import read_credentials

log = logging.getLogger(__name__)


def run_client(
    settings: ClientSettings, dataset: Any = None, trainer: Trainer = train_honestly, fetch: bool = False
) -> tuple[Plan, Weights | None]:
    """Returns the plan and, with `fetch` or `settings.out`, the finished model."""
    check_transport(settings.server, settings.tls, settings.insecure)
    devices.pick_device(settings.device)
    for plugin in settings.plugins:
        registry.add_file(plugin)
    if settings.role == "malicious":
        checked_attack(settings.attack)
    if settings.data is not None and settings.data not in DATA_SET_NAMES:
        existing_path(settings.data)
    credentials = read_credentials(settings.tls, "client") if settings.tls else None
    if credentials:
        if "id" in settings.model_fields_set and settings.id != credentials.holder.name:
            raise SettingsError(
                f"The certificate in {settings.tls} is for {credentials.holder.name}, not {settings.id}."
            )
        settings = settings.model_copy(update={"id": credentials.holder.name})
    if settings.out:  # Better now than after the last round.
        settings.out.parent.mkdir(parents=True, exist_ok=True)
        if settings.out.is_dir() or not os.access(settings.out.parent, os.W_OK):
            raise SettingsError(f"--out {settings.out} is not a file that can be written.")
    connection = Connection(settings.server, settings.id, credentials, settings.give_up_after)
    try:
        return _Session(settings, connection, partial(Participant, settings, dataset=dataset, trainer=trainer)).run(
            fetch
        )
    finally:
        connection.close()


def _read_plan(plan_json: str) -> Plan:
    try:
        return foreign_plan(json.loads(plan_json))
    except (ValueError, SettingsError) as error:
        raise LinkError(f"The server's plan is not one that this release of fssl knows.\n{error}") from error


class _Session:
    def __init__(
        self, settings: ClientSettings, connection: Connection, prepare: Callable[[Plan], Participant]
    ) -> None:
        self._settings, self._connection, self._prepare = settings, connection, prepare
        self._plan_json = connection.plan()
        self._participant = prepare(_read_plan(self._plan_json))
        self._entered: tuple[str, str] | None = None
        self._trained: tuple[tuple[int, str, str], bytes] | None = None
        self._current: pb.Task | None = None
        self._unwanted: pb.Task | None = None
        self._over = threading.Event()

    def run(self, fetch: bool) -> tuple[Plan, Weights | None]:
        seat = self._connection.join()
        log.info("Joined %s as %s. Waiting for a round.", self._settings.server, self._settings.id)
        threading.Thread(target=self._beat, daemon=True).start()
        try:
            self._participant.take_seat(seat)
            while (task := self._connection.next_task()).kind == pb.Task.TRAIN:
                if task.plan_json != self._plan_json:
                    log.info("The server came back with another plan.")
                    self._plan_json = task.plan_json
                    self._participant, self._entered = self._prepare(_read_plan(task.plan_json)), None
                    self._participant.take_seat(seat)
                self._take_part(task)
            log.info("The federation has finished after round %d.", task.round)
            plan = _read_plan(task.plan_json)
            return plan, self._finished_model(task, plan) if fetch or self._settings.out else None
        finally:
            self._over.set()

    def _beat(self) -> None:
        while not self._over.wait(self._connection.heartbeat_seconds):
            task = self._current
            awaited = self._connection.heartbeat()
            if task is not None and awaited not in (None, task.round):
                self._unwanted = task

    def _take_part(self, task: pb.Task) -> None:
        started, key = time.monotonic(), (task.round, task.model.sha256, task.plan_json)
        self._current = task
        try:
            # A restarted server asks again for the round that it had open.
            if self._trained is None or self._trained[0] != key:
                self._trained = key, self._train(task)
            self._connection.upload(task.round, self._trained[1], self._participant.samples, self._participant.loss)
            log.info("Round %d of %d: uploaded after %.1f s.", task.round, task.rounds, time.monotonic() - started)
        except TaskOver as reason:
            log.warning("Round %d of %d: no upload, as %s.", task.round, task.rounds, reason)
        except Refused as reason:
            log.error("Round %d of %d: the server refused the upload: %s.", task.round, task.rounds, reason)

    def _train(self, task: pb.Task) -> bytes:
        if self._settings.threads is None and is_loopback(split_address(self._settings.server)[0]):
            torch.set_num_threads(max(1, usable_cores() // max(1, task.clients)))
        self._enter(task)
        model = self._connection.download(task.model)
        console = Console(stderr=True)
        hidden = not console.is_terminal or self._settings.log_format == "json"
        with Progress(console=console, transient=True, disable=hidden) as progress:
            bar = progress.add_task(f"Round {task.round} of {task.rounds}")

            def on_step(done: int, steps: int) -> None:
                if self._unwanted is task:
                    raise TaskOver("the round went on without this client")
                progress.update(bar, completed=done, total=steps)

            return self._participant.train(model, task.round, on_step)

    def _enter(self, task: pb.Task) -> None:
        if self._entered != (task.federation, task.fixed.sha256):
            self._participant.enter(task.federation, self._connection.download(task.fixed) if task.fixed.size else None)
            self._entered = task.federation, task.fixed.sha256

    def _finished_model(self, task: pb.Task, plan: Plan) -> Weights:
        if self._entered is None:
            self._enter(task)
        weights = self._participant.own_model(self._connection.download(task.model))
        if self._settings.out:
            save_encoder(self._settings.out, weights, plan)
            log.info("Saved the model as %s.", self._settings.out)
        return weights
