from connic import StopProcessing


async def identify(content, context):
    payload = context.get("payload", {})
    if not payload.get("card"):
        raise StopProcessing("Show your card.")
    context.update(member=payload["card"], plan="gold", chat_id=payload["chat_id"])
    return content
