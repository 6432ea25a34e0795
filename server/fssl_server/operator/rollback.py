"""Returning a stopped run to an earlier round."""

import tempfile
from pathlib import Path

from fssl_common.errors import RunFolderError
from fssl_server.storage.run_folder import Damage, RunFolder


def roll_back(folder: RunFolder, number: int) -> Path:
    """The later rounds, damaged or not, move to a folder, which is returned."""
    folder.read_header()
    with folder.locked():
        logged, kept = len(folder.lines()), folder.kept_models()
        earlier = [round for round in kept if round <= logged and round < max(logged, *kept)]
        if number > logged and number in kept:
            folder.recover()  # It names the lines that the log has lost.
        if number not in earlier or not _is_intact(folder, number):
            earlier = [round for round in earlier if _is_intact(folder, round)]
            listing = ", ".join(map(str, earlier)) or "none"
            raise RunFolderError(f"{folder.path} keeps no intact earlier model of round {number}. It keeps: {listing}.")
        aside = Path(tempfile.mkdtemp(prefix=f"rolled-back-to-{number}-", dir=folder.path))
        folder.set_aside_after(number, aside)
        return aside


def _is_intact(folder: RunFolder, number: int) -> bool:
    records = folder.records(number)
    try:
        folder.committed_model(records)
    except Damage:
        return False
    return True
