from middleware._members import identify


async def before(content: dict, context: dict) -> dict:
    content = await identify(content, context)
    content["parts"].insert(0, {"text": "[Open until six]"})
    content["parts"].append({"data": b"No food.", "mime_type": "text/plain"})
    return content


async def after(response: str, context: dict) -> str:
    assert context["duration_ms"] >= 0
    tokens = context["token_usage"]["total_tokens"]
    return f"{response.strip()} ({context.get('lookups', 0)} lookups, {tokens} tokens)"
