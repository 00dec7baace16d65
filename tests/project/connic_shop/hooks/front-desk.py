from connic import AbortTool


async def before(tool_name: str, params: dict, context: dict) -> dict:
    if tool_name == "trigger_agent" and params["agent_name"] != "late-fee":
        raise AbortTool({"error": "Not from this desk."})
    if "book_id" in params:
        params["book_id"] = params["book_id"].upper()
    return params


def after(tool_name, params, result):
    if isinstance(result, dict) and "supplier_code" in result:
        return result | {"supplier_code": "***"}
    return None
