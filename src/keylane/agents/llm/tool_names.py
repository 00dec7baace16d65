"""The names by which a model knows the tools of MCP servers."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from keylane.journal.values import digest

MAX_LENGTH = 64
_ACCEPTED = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")  # by every provider


def model_names(tools: Sequence[tuple[str, str]], taken: Collection[str]) -> list[str]:
    """For each (server, tool): its own name, or else `server_tool`, or that and a digest."""
    names, used = dict[tuple[str, str], str](), set(taken)
    for spell in (_own, _qualified, _digested):
        wanted = {each: spell(*each) for each in tools if each not in names}
        counts = Counter(wanted.values())
        for each, name in wanted.items():
            if counts[name] == 1 and name not in used and _ACCEPTED.fullmatch(name):
                names[each] = name
        used.update(names.values())
    return [names[each] for each in tools]


def _own(server: str, tool: str) -> str:
    return tool


def _qualified(server: str, tool: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-])", "_", f"{server}_{tool}")


def _digested(server: str, tool: str) -> str:
    mark = digest(server.encode(), tool.encode())[:12]
    return f"{_qualified(server, tool)[: MAX_LENGTH - len(mark) - 1]}_{mark}"
