def build(context, builder_args, test_name, payload, files):
    return {"page": "Emma"}
