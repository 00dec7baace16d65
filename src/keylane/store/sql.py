"""The named statements in `queries/`. `({name})` in one stands for the query of that name."""

import re
from collections.abc import Iterator
from importlib.resources import files
from importlib.resources.abc import Traversable


def files_in(folder: Traversable) -> Iterator[Traversable]:
    for path in folder.iterdir():
        yield from files_in(path) if path.is_dir() else (path,)


def _read_queries() -> dict[str, bytes]:
    queries: dict[str, bytes] = {}
    for path in files_in(files("keylane.store") / "queries"):
        _, *parts = re.split(r"^-- name: (\w+)\n", path.read_text("utf-8"), flags=re.MULTILINE)
        for name, text in zip(parts[::2], parts[1::2], strict=True):
            assert name not in queries, f"two queries are named {name}"
            queries[name] = text.strip().encode()
    return {name: _whole(name, queries) for name in queries}


def _whole(name: str, queries: dict[str, bytes]) -> bytes:
    def part(found: re.Match[bytes]) -> bytes:
        return b"(\n%b\n)" % _whole(found[1].decode(), queries).rstrip(b";")

    return re.sub(rb"\(\{(\w+)\}\)", part, queries[name])


SQL = _read_queries()
