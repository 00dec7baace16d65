"""A tool's result, from MCP's content blocks to the value that hooks and the model get."""

from typing import Any

from keylane.journal.values import decode, encode


def value_of(result: dict[str, Any]) -> Any:
    """Text, or the structured content if the text only spells that out, or else both."""
    blocks = result.get("content") or []
    texts = [_text(block) for block in blocks]
    text, data = "\n".join(texts), result.get("structuredContent")
    if data is None or _repeats_binary(data, blocks):
        return text
    if not texts and data != {"result": []}:
        return data
    # The Python SDK wraps whatever is not an object, and gives each item of a list a block.
    wrapped = isinstance(data, dict) and list(data) == ["result"]
    parsed = [_parsed(each) for each in texts]
    for value in (data, data["result"]) if wrapped else (data,):
        if [value] in (texts, parsed) or value in (texts, parsed):
            return value
    return {"text": text, "data": data}


def _text(block: dict[str, Any]) -> str:
    inner = block.get("resource") or block
    if "text" in inner:
        return str(inner["text"])
    if block.get("type") == "resource_link":
        return f"[A link to {block.get('name')}: {block.get('uri')}]"
    kind, size = inner.get("mimeType") or "binary", len(_binary(block).rstrip("=")) * 3 // 4
    return f"[Left out: {size} bytes of {kind} content]"


def _binary(block: dict[str, Any]) -> str:
    inner = block.get("resource") or block
    return str(inner.get("data") or inner.get("blob") or "")


def _repeats_binary(data: Any, blocks: list[dict[str, Any]]) -> bool:
    first = next(filter(None, map(_binary, blocks)), None)
    return first is not None and first.encode() in encode(data, "the result")


def _parsed(text: str) -> Any:
    try:
        return decode(text)
    except (ValueError, RecursionError):
        return text
