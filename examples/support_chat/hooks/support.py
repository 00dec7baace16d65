from keylane import AbortTool


def before(tool_name, params):
    """A model can name any of the project's agents, so say which it may."""
    if tool_name == "trigger_agent" and params.get("agent_name") != "warranty":
        raise AbortTool({"error": "You can hand over only to the agent warranty."})
