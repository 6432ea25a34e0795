"""What the log says about a committed round."""

import logging
import shlex
from collections.abc import Mapping
from datetime import timedelta

from fssl_common import registry
from fssl_common.runtime.tables import percent
from fssl_server.settings import ServerSettings
from fssl_server.storage.records import ClientHistory, RoundRecord, verdict_table
from fssl_server.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

WARN_AFTER_ROUNDS = 5


def log_recipe(settings: ServerSettings, encoder_rate: float) -> None:
    training = settings.training
    log.info(
        "The run trains %s with %s, from %s, at a rate of %g%s.%s",
        f"adapters of rank {settings.model.lora}" if settings.model.lora else "the encoder",
        registry.bare(settings.task.name),
        settings.initial_weights or "random weights",
        encoder_rate,
        f" after {training.warmup_steps} steps of warm-up in each round" if training.warmup_steps else "",
        f" Only the head trains until round {training.head_rounds} is over." if training.head_rounds else "",
    )


def log_round(record: RoundRecord, histories: Mapping[str, ClientHistory], folder: RunFolder) -> None:
    log.info(
        "Round %d is committed: %s accepted %d of %d uploads.%s%s",
        record.round,
        record.defense,
        sum(verdict.accepted for verdict in record.verdicts),
        len(record.verdicts),
        "" if record.claimed_loss is None else f" They claim a loss of {record.claimed_loss:.4g}.",
        "" if record.accuracy is None else f" Accuracy {percent(record.accuracy)}.",
        extra={
            "table": verdict_table(record.verdicts, record.refusals, record.missing),
            "fields": {"record": record.model_dump()},
        },
    )
    if record.model_kept:
        log.warning("The model stays as it was: %s.", record.model_kept)
    if record.ailment:
        log.warning(
            "The model is ailing: %s. The last healthy one is kept: fssl rollback %s --to %d",
            record.ailment,
            shlex.quote(str(folder.path)),
            folder.last_healthy(),
        )
    for client in record.selected:
        history = histories[client]
        if history.left_out_in_a_row and history.left_out_in_a_row % WARN_AFTER_ROUNDS == 0:
            log.warning(
                "%s was left out of its last %d rounds (%s). It is hostile, or honest and unlike the "
                "others; either way the model learns nothing from it. See: fssl explain %s -- %s",
                client,
                history.left_out_in_a_row,
                history.last_reason,
                shlex.quote(str(folder.path)),
                client,
            )


def log_forecast(record: RoundRecord, rounds_left: int) -> None:
    if rounds_left > 0:
        rest = timedelta(seconds=round(record.seconds * rounds_left))
        log.info("That round took %.1f s. At this pace, the other %d will take %s.", record.seconds, rounds_left, rest)
