"""Client ids. The narrow alphabet keeps them inert in paths, terminals, metrics and spreadsheets."""

import re
from typing import Annotated

from pydantic import AfterValidator

from fssl_common.errors import SettingsError

ID_RULE = "An id is 1 to 64 of A-Z a-z 0-9 . _ - and starts with a letter or digit"


def is_client_id(text: str) -> bool:
    return re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", text) is not None


def checked_id(text: str) -> str:
    if not is_client_id(text):
        raise SettingsError(f"{ID_RULE}, which {text!r:.80} is not.")
    return text


ClientId = Annotated[str, AfterValidator(checked_id)]
