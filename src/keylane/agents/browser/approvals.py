"""Waiting for an approval closes the page, so the approved call finds none, and does nothing.

Its approval then stands for one more call: with the same arguments, at the same URL, on an element
of the same role and name. Otherwise each new try would ask, wait and lose the page again.
"""

import re
from collections.abc import Awaitable
from typing import Any

from keylane.agents.browser.tools import NO_PAGE
from keylane.errors import StepFailed
from keylane.journal.values import decode, request_digest
from keylane.project.model import BUILTIN_TOOLS

_ELEMENT = re.compile(r"- (.*?)(?: \[[^\]]*\])* \[ref=(\w+)\]")


class StandingApprovals:
    """It knows only what steps have returned, so a replay rebuilds it."""

    def __init__(self) -> None:
        self._url: str | None = None
        self._elements: dict[str, str] = {}
        self._unused: set[object] = set()

    def subject(self, tool: str, arguments: bytes) -> object:
        """What an approval of this call would be for. None unless it is a browser's."""
        if tool not in BUILTIN_TOOLS:
            return None
        words = re.findall(r"\w+", str(decode(arguments).get("target")))
        return tool, request_digest(arguments), self._url, *map(self._elements.get, words)

    def spend(self, subject: object) -> bool:
        stands = subject in self._unused
        self._unused.discard(subject)
        return stands

    async def follow(self, call: Awaitable[Any], subject: object, approved: bool) -> Any:
        try:
            result = await call
        except StepFailed as failure:
            if not (approved and str(failure).endswith(NO_PAGE)):
                raise
            self._unused.add(subject)
            raise StepFailed(f"{failure} The approval stands for this same call.") from None
        if isinstance(result, dict) and "url" in result:
            self._url = result["url"]
            self._elements |= {
                ref: name for name, ref in _ELEMENT.findall(result.get("outline", ""))
            }
        return result
