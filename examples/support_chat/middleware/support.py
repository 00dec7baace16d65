from keylane import StopProcessing


def before(content, context):
    """Give the model the customer's words, rather than the event's JSON."""
    payload = context["payload"]
    if not payload.get("text"):
        raise StopProcessing("How can we help?")
    context["customer"] = payload.get("customer", "the customer")
    content["parts"][0] = {"text": str(payload["text"])}  # any photos follow it
