def before(content, context):
    payload = context["payload"]
    text = f"Process {payload['process_id']} is now: {payload['status']}."
    return {"role": "user", "parts": [{"text": text}]}
