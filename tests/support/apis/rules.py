"""The strictest rules that any provider has for a conversation, and how to read each API's.

A reader gives the messages as (role, texts, ids of calls, ids of results).
"""

import re


def broken(messages, model):
    """Why a provider would refuse these messages, if one would."""
    accepted = "[A-Za-z0-9]{9}" if "mistral" in model else "[A-Za-z0-9_-]{1,40}"
    seen, unanswered, last = set(), [], "assistant"
    for role, texts, calls, results in messages:
        if not (texts or calls or results) or not all(text.strip() for text in texts):
            return "a message is blank"
        if results:
            if not set(results) <= set(unanswered):
                return "a result answers no call"
            unanswered, last = [id for id in unanswered if id not in results], "tool"
            continue
        if unanswered:
            break
        if (role == "assistant") == (last == "assistant"):
            return f"{role} cannot follow {last}"
        for id in calls:
            if id in seen or not re.fullmatch(accepted, id):
                return f"the id {id!r} is not valid, or not unique"
            seen.add(id)
        unanswered, last = calls, role
    return "a call has no result" if unanswered else None


def _texts(content):
    if isinstance(content, str):
        return [content]
    return [part["text"] for part in content or () if "text" in part]


def _inner(blocks, kind, field):
    return [block[kind][field] for block in blocks if kind in block]


def chat(body):
    return [
        (
            message["role"],
            _texts(message.get("content")),
            [call["id"] for call in message.get("tool_calls", ())],
            [message["tool_call_id"]] if message["role"] == "tool" else [],
        )
        for message in body["messages"]
        if message["role"] not in ("system", "developer")
    ]


def responses(body):
    messages = []
    for item in body["input"]:
        if item.get("type") == "function_call_output":
            messages.append(("tool", _texts(item["output"]), [], [item["call_id"]]))
        elif item.get("type") == "function_call":
            if messages[-1][0] != "assistant":
                messages.append(("assistant", [], [], []))
            messages[-1][2].append(item["call_id"])
        elif item.get("role") in ("user", "assistant"):
            messages.append((item["role"], _texts(item["content"]), [], []))
    return messages


def anthropic(body):
    return [
        (
            message["role"],
            _texts(message["content"]),
            [block["id"] for block in message["content"] if block["type"] == "tool_use"],
            [block["tool_use_id"] for block in message["content"] if "tool_use_id" in block],
        )
        for message in body["messages"]
    ]


def gemini(body):
    return [
        (
            message["role"].replace("model", "assistant"),
            _texts(message["parts"]),
            _inner(message["parts"], "functionCall", "id"),
            _inner(message["parts"], "functionResponse", "id"),
        )
        for message in body["contents"]
    ]


def bedrock(body):
    messages = [
        (
            message["role"],
            _texts(message["content"]),
            _inner(message["content"], "toolUse", "toolUseId"),
            _inner(message["content"], "toolResult", "toolUseId"),
        )
        for message in body["messages"]
    ]
    assert "toolConfig" in body or not any(calls for _, _, calls, _ in messages)
    return messages
