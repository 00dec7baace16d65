"""The named statements in `queries/*.sql`."""

import re
from importlib.resources import files


def _read_queries() -> dict[str, bytes]:
    queries: dict[str, bytes] = {}
    for path in (files("keylane.store") / "queries").iterdir():
        _, *parts = re.split(r"^-- name: (\w+)\n", path.read_text("utf-8"), flags=re.MULTILINE)
        for name, text in zip(parts[::2], parts[1::2], strict=True):
            assert name not in queries, f"two queries are named {name}"
            queries[name] = text.strip().encode()
    return queries


SQL = _read_queries()
