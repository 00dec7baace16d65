"""The `mcp_servers` section. No message here quotes a value, since it may be a credential."""

import re
import shlex
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from keylane.project.fields.basics import (
    PositiveSeconds,
    Section,
    Text,
    is_http_address,
    matching,
    switch,
)

MAX_SERVERS = 50
PLACEHOLDER = re.compile(
    r"\$\{\s*(?:context\.(?P<path>[^\s{}.]+(?:\.[^\s{}.]+)*)|(?P<variable>[A-Za-z_]\w*))\s*\}"
)
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_OWN_HEADERS = ("content-length", "transfer-encoding", "mcp-session-id", "mcp-protocol-version")
BAD_CHARACTER = "a line break, or another character that a header cannot hold"


def fits_a_header(text: str) -> bool:
    return text.isascii() and text.isprintable()


def is_url(text: str) -> bool:
    return is_http_address(text) and " " not in text


def is_among(tool: str, patterns: Iterable[str]) -> bool:
    return any(tool == pattern or fnmatchcase(tool, pattern) for pattern in patterns)


def _template(text: str, *, per_run: bool = False, for_a_shell: bool = False) -> str:
    rest = PLACEHOLDER.sub("", text)
    if "${" in rest or (not for_a_shell and re.search(r"(?<!\w)\$([A-Z_]{2}|context\.)", rest)):
        raise ValueError(f"write a placeholder as ${{NAME}}{' or ${context.path}' * per_run}")
    if not per_run and any(found["path"] for found in PLACEHOLDER.finditer(text)):
        raise ValueError("only `headers` can take a value from the context")
    if "\0" in text:
        raise ValueError("it holds a null character")
    return text


def _url(text: str) -> str:
    text = _template(text.strip())
    if not (text.startswith("${") or is_url(PLACEHOLDER.sub("1", text))):
        raise ValueError("expected an address that starts with http:// or https://")
    return text


def _pairs(value: Any) -> Any:
    if not isinstance(value, dict) or not all(isinstance(each, str) for each in value.values()):
        raise ValueError("expected lines of `Name: value`, indented below it")
    return value


def _headers(headers: dict[str, str]) -> dict[str, str]:
    seen = set()
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise ValueError("a header's name has letters, digits and hyphens, and no spaces")
        if name.lower() in _OWN_HEADERS:
            raise ValueError(f"Keylane sets {name} itself; remove it")
        if name.lower() in seen:
            raise ValueError(f"{name} is given twice")
        if not fits_a_header(PLACEHOLDER.sub("", _template(value, per_run=True).strip())):
            raise ValueError(f"{name} has {BAD_CHARACTER}")
        seen.add(name.lower())
    return {name: value.strip() for name, value in headers.items()}


def _environment(variables: dict[str, str]) -> dict[str, str]:
    if not all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) for name in variables):
        raise ValueError("a variable's name has letters, digits and _")
    return {name: _template(value) for name, value in variables.items()}


def _split(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


def _all_or_some(value: Any) -> Any:
    """`true` is every tool of the server."""
    if not isinstance(value, str | bool):
        return value
    named = switch(value)
    return ["*"] if named == {} else [] if named is None else [named]


_Word = Annotated[str, AfterValidator(lambda text: _template(text, for_a_shell=True))]
_Words = Annotated[tuple[_Word, ...], BeforeValidator(_split)]
_Pairs = Annotated[dict[str, str], BeforeValidator(_pairs)]
_Names = Annotated[tuple[Text, ...], BeforeValidator(_all_or_some)]


class McpServer(Section):
    name: Annotated[
        str, matching(r"[A-Za-z0-9_-]{1,64}", "a name of up to 64 letters, digits, _ or -")
    ]
    url: Annotated[str, AfterValidator(_url)] | None = None
    headers: Annotated[_Pairs, AfterValidator(_headers)] = Field(default_factory=dict, repr=False)
    command: _Words = ()
    args: _Words = ()
    env: Annotated[_Pairs, AfterValidator(_environment)] = Field(default_factory=dict, repr=False)
    tools: Annotated[_Names, Field(min_length=1)] = ("*",)
    discoverable: bool = False
    read_only: _Names = ()
    idempotent: _Names = ()
    atomic: _Names = ()
    trust_annotations: bool = False
    timeout: PositiveSeconds = 60

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.url) == bool(self.command):
            raise ValueError(f"{self.name} needs either `url` or `command`, and not both")
        if self.command and self.headers:
            raise ValueError(f"`headers` go with `url`; give {self.name} its settings in `env`")
        if self.url and (self.env or self.args):
            raise ValueError(f"`env` and `args` go with `command`, but {self.name} has a `url`")
        if both := set(self.read_only) & set(self.idempotent):
            raise ValueError(f"list {min(both)} under `read_only` or `idempotent`, not both")
        return self

    @property
    def secrets(self) -> list[str]:
        """The variables that go into its address, its headers and its program's variables."""
        texts = self.url or "", *self.headers.values(), *self.env.values()
        found = (PLACEHOLDER.finditer(each) for each in texts)
        return [each["variable"] for within in found for each in within if each["variable"]]


def _distinct(servers: tuple[McpServer, ...]) -> tuple[McpServer, ...]:
    if len(servers) > MAX_SERVERS:
        raise ValueError(f"an agent may have {MAX_SERVERS} servers at most")
    names = [server.name for server in servers]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two servers are named {twice[0]}")
    return servers


def _listed(value: Any) -> Any:
    if isinstance(value, dict):
        raise ValueError("expected a list: begin each server with `- name:`")
    return value


McpServers = Annotated[tuple[McpServer, ...], BeforeValidator(_listed), AfterValidator(_distinct)]
