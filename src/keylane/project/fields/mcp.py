"""The `mcp_servers` section."""

from keylane.project.fields.basics import Section, Text


class McpServer(Section):
    name: Text


McpServers = tuple[McpServer, ...]
