"""The hash by which descriptions are named and compared. It is stored, so it never changes."""

import hashlib
import json


def digest(value: object) -> str:
    """Returns a short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
