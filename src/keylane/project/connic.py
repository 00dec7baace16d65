"""The parts of Connic's format that Keylane lacks. Each is refused by name, never ignored."""

CONNIC_FIELDS = {
    "approval.inputs",
    "database",
    "files",
    "knowledge",
    "mcp_servers.bridge",
    "reasoning",
    "retrieval",
    "voice_config",
}
_TOOL_FAMILIES = ("api:", "db_", "file_", "kb_", "retrieval_", "web_")


def is_connic_tool(reference: str) -> bool:
    if "." in reference and not reference.startswith("api:"):
        return False
    return reference.startswith(_TOOL_FAMILIES) or reference.endswith("_knowledge")


def not_supplied(tool: str) -> str:
    return (
        f"{tool!r} is one of Connic's predefined tools, which Keylane does not host; define it in "
        "tools/__init__.py, or take it from an MCP server"
    )


def unsupported(feature: str) -> str:
    return f"{feature!r} is a Connic feature that Keylane does not have; remove it"
