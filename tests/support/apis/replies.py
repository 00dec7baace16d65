"""A reply in each API's form. Each counts 1,000 tokens in, 600 of them cached, and 100 out."""

import json
import struct
from zlib import crc32

from support.provider import Response, says

USUAL = "usual"


def _reason(finish, calls, with_calls, without):
    return finish if finish != USUAL else with_calls if calls else without


def chat(request, text, calls, finish=USUAL):
    tool_calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
        for id, name, given in calls
    ]
    reply = says(text, finish=_reason(finish, calls, "tool_calls", "stop"), tool_calls=tool_calls)
    reply.body["model"] = request.model
    reply.body["usage"] = {
        "prompt_tokens": 1000,
        "completion_tokens": 100,
        "total_tokens": 1100,
        "prompt_tokens_details": {"cached_tokens": 600},
    }
    return reply


def responses(request, text, calls, finish="completed"):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    output = [{"type": "message", "id": "msg_1", "role": "assistant", "content": content}]
    output += [
        {"type": "function_call", "call_id": id, "name": name, "arguments": json.dumps(given)}
        for id, name, given in calls
    ]
    usage = {"input_tokens": 1000, "output_tokens": 100, "total_tokens": 1100}
    usage["input_tokens_details"] = {"cached_tokens": 600}
    body = {"id": "r", "object": "response", "created_at": 1, "model": request.model}
    body |= {"status": finish, "output": output, "usage": usage}
    if finish in ("max_output_tokens", "content_filter"):
        body |= {"status": "incomplete", "incomplete_details": {"reason": finish}}
    return Response(body)


def anthropic(request, text, calls, finish=USUAL):
    blocks = [{"type": "text", "text": text}] if text else []
    blocks += [{"type": "tool_use", "id": id, "name": name, "input": a} for id, name, a in calls]
    stop = {"stop_reason": _reason(finish, calls, "tool_use", "end_turn")}
    usage = {"input_tokens": 400, "cache_read_input_tokens": 600, "output_tokens": 100}
    message = {"id": "m", "type": "message", "role": "assistant", "model": request.model}
    if not request.body.get("stream"):
        return Response(message | stop | {"content": blocks, "usage": usage})
    events = [{"type": "message_start", "message": message | {"content": [], "usage": usage}}]
    for index, block in enumerate(blocks):
        start, delta = {"text": ""}, {"type": "text_delta", "text": text}
        if block["type"] == "tool_use":
            start = {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        events += [
            {"type": "content_block_start", "index": index, "content_block": block | start},
            {"type": "content_block_delta", "index": index, "delta": delta},
            {"type": "content_block_stop", "index": index},
        ]
    if finish:
        events += [{"type": "message_delta", "delta": stop, "usage": usage}]
        events += [{"type": "message_stop"}]
    stream = "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events)
    return Response(stream.encode(), headers={"Content-Type": "text/event-stream"})


def gemini(request, text, calls, finish="STOP"):
    parts = [{"text": text}] if text else []
    parts += [{"functionCall": {"id": id, "name": name, "args": a}} for id, name, a in calls]
    candidate = {"content": {"role": "model", "parts": parts}, "finishReason": finish}
    usage = {"promptTokenCount": 1000, "cachedContentTokenCount": 600, "candidatesTokenCount": 100}
    return Response({"candidates": [candidate], "usageMetadata": usage})


def bedrock(request, text, calls, finish=USUAL):
    stop = {"stopReason": _reason(finish, calls, "tool_use", "end_turn")}
    usage = {"inputTokens": 400, "cacheReadInputTokens": 600, "outputTokens": 100}
    counted = {"usage": usage | {"totalTokens": 1100}, "metrics": {"latencyMs": 1}}
    uses = [({"toolUseId": id, "name": name}, given) for id, name, given in calls]
    if not request.path.endswith("-stream"):
        content = [{"text": text}] if text else []
        content += [{"toolUse": use | {"input": given}} for use, given in uses]
        message = {"role": "assistant", "content": content}
        return Response({"output": {"message": message}} | stop | counted)
    events = [("messageStart", {"role": "assistant"})]
    if text:
        events.append(("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": text}}))
    for index, (use, given) in enumerate(uses, 1):
        at = {"contentBlockIndex": index}
        events += [
            ("contentBlockStart", at | {"start": {"toolUse": use}}),
            ("contentBlockDelta", at | {"delta": {"toolUse": {"input": json.dumps(given)}}}),
            ("contentBlockStop", at),
        ]
    events += [("messageStop", stop), ("metadata", counted)] if finish else []
    stream = b"".join(_frame(kind, event) for kind, event in events)
    return Response(stream, headers={"Content-Type": "application/vnd.amazon.eventstream"})


def _frame(kind, event):
    headers = b"".join(
        bytes([len(name)]) + name + struct.pack("!BH", 7, len(value)) + value
        for name, value in ((b":message-type", b"event"), (b":event-type", kind.encode()))
    )
    payload = json.dumps(event).encode()
    prelude = struct.pack("!II", 16 + len(headers) + len(payload), len(headers))
    frame = prelude + struct.pack("!I", crc32(prelude)) + headers + payload
    return frame + struct.pack("!I", crc32(frame))
