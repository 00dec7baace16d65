def is_written(output, context):
    return output["id"] == context["payload"]["id"]
