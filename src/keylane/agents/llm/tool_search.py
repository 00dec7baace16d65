"""Finds the discoverable tools that fit a model's words."""

import math
import re
from collections.abc import Sequence
from typing import Any

from keylane.messages.conversations import ToolSchema

MAX_FOUND = 5
MAX_NAMED = 200
MAX_WORDS = 100  # of a query
_NAME_WEIGHT = 3
_FILLERS = frozenset("a an and for from in is it me my of on or that the this to tool with".split())  # noqa: SIM905


def search(query: str, tools: Sequence[ToolSchema]) -> dict[str, Any]:
    """The best first. A word counts for more in a name, and the fewer tools have it."""
    named = [set(_words(tool.name)) for tool in tools]
    described = [set(_words(_about(tool))) | name for tool, name in zip(tools, named, strict=True)]
    scores = [math.inf if tool.name == query.strip() else 0.0 for tool in tools]
    for word in list(dict.fromkeys(_words(query)))[:MAX_WORDS]:
        having = [at for at, words in enumerate(described) if word in words]
        for at in having:
            weight = _NAME_WEIGHT if word in named[at] else 1
            scores[at] += weight * math.log(1 + len(tools) / len(having))
    best = sorted((at for at, score in enumerate(scores) if score), key=lambda at: -scores[at])
    found = [tools[at] for at in best[:MAX_FOUND]]
    result: dict[str, Any] = {
        "tools": [
            {"name": tool.name, "description": tool.description, "parameters": tool.schema}
            for tool in found
        ]
    }
    if not found:
        result["note"] = "Nothing matches. Search again with other words, or one of these names."
        result["names"] = [tool.name for tool in tools[:MAX_NAMED]]
    elif len(best) > MAX_FOUND:
        result["other_matches"] = [tools[at].name for at in best[MAX_FOUND:MAX_NAMED]]
    return result


def _about(tool: ToolSchema) -> str:
    properties = tool.schema.get("properties")
    parts = [tool.description]
    for name, schema in properties.items() if isinstance(properties, dict) else ():
        parts += [name, str(schema.get("description", "")) if isinstance(schema, dict) else ""]
    return " ".join(parts)


def _words(text: str) -> list[str]:
    """Of prose, snake_case or camelCase, without the commonest English endings."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", " ", text).casefold())
    ending = r"(?<=\w{3})(ies|ings?|ed|es|e|y|(?<!s)s)$"
    return [re.sub(ending, "", word) for word in words if word not in _FILLERS]
