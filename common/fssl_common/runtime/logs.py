"""Log lines, as text or JSON. Text from another party never reaches a terminal as control codes."""

import json
import logging
import sys
from datetime import UTC, datetime


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno <= logging.INFO else f"{record.levelname}: "
        line = f"{self.formatTime(record, '%H:%M:%S')} {level}{printable(record.message)}"
        return f"{line}\n{record.table}" if hasattr(record, "table") else line


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            # Looked up for each line, because a live progress bar swaps the stream.
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:
            self.handleError(record)


def start_logging(style: str, *packages: str) -> None:
    handler = _StderrHandler()
    handler.setFormatter(JsonFormatter() if style == "json" else TextFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    for package in ("fssl_common", *packages):
        logging.getLogger(package).setLevel(logging.INFO)
