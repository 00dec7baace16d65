"""Short digests that are the same in every process."""

import hashlib
import json
from typing import Any


def digest_of(value: Any) -> str:
    """The digest of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
