"""Errors that a user can mend. Commands print them as one message, with no traceback."""

import difflib
from collections.abc import Iterable


class FsslError(Exception):
    """Whatever a user can mend. Its message names the cause, and its subclasses in `fssl_common.errors` the kind.

    Example:
        >>> import fssl
        >>> try:
        ...     fssl.run("quick", out="runs/typo", defense="krumm")
        ... except fssl.FsslError as error:
        ...     print(str(error)[:45])
        Unknown defense 'krumm'. Did you mean 'krum'?
    """

    exit_code = 1


class SettingsError(FsslError):
    exit_code = 2


class DataError(FsslError):
    exit_code = 3


class RunFolderError(FsslError):
    exit_code = 4


class LinkError(FsslError):
    """The other side cannot be reached, or will not have us."""

    exit_code = 5


class RoundError(FsslError):
    """A round could not be completed, through no upload's fault."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> SettingsError:
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listing = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
    return SettingsError(f"Unknown {kind} {name!r}.{hint} Known: {listing}.")
