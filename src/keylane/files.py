"""A file that a tool returns for a model to look at."""

from dataclasses import dataclass, field
from typing import Literal

TOOL_FILE = "tool_file"


@dataclass(kw_only=True)
class ToolFile:
    """Return one, or a list with some among other values. Give either `data` or `uri`."""

    mime_type: str
    data: bytes | None = field(default=None, repr=False)
    uri: str | None = None
    name: str | None = None
    size_bytes: int | None = None
    type: Literal["tool_file"] = "tool_file"  # by which its JSON is known

    def __post_init__(self) -> None:
        if not (isinstance(self.mime_type, str) and "/" in self.mime_type.strip("/")):
            raise ValueError("ToolFile: mime_type must be one such as application/pdf")
        if (self.data is None) == (self.uri is None):
            raise ValueError("ToolFile: give exactly one of data and uri")
        if self.data is None:
            return
        if not isinstance(self.data, bytes | bytearray):
            raise TypeError("ToolFile: data must be bytes")
        if self.size_bytes not in (None, len(self.data)):
            raise ValueError(f"ToolFile: size_bytes is not that of data, {len(self.data)}")
        self.size_bytes = len(self.data)
