"""Every random stream is derived from what it is for, so that no draw depends on an earlier one."""

import hashlib
import json


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed from, say, (seed, round, client id, purpose)."""
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:8]) >> 1
