async def delivered(output, context):
    return context["payload"].get("fate") != "undelivered"
