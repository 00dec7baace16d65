"""The results that were too large to show at once, and the tool that reads on in them."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

from keylane.errors import PermanentError
from keylane.journal.conversation.headers import HiddenHeaders
from keylane.journal.conversation.tool_results import READER, part_of, result_id, whole_text
from keylane.journal.redactions import Redactions
from keylane.project.tools import Tool, tool

ONLY_THIS_RUN = (
    "Only a result that was shortened since the latest user message can be read on. The rest of "
    "an earlier one is no longer available."
)


class CutResults:
    """A replay is handed every result again, and so fills this as the first execution did."""

    def __init__(self, taken: Collection[str]) -> None:
        self.texts: dict[str, str] = {}
        self.name = READER
        while self.name in taken:
            self.name = f"keylane_{self.name}"

    def shown(
        self, result: Any, redactions: Redactions, headers: HiddenHeaders, call_id: str
    ) -> str:
        text, is_cut = whole_text(result, redactions, headers)
        if not is_cut:
            return text
        self.texts[name := result_id(call_id, text)] = text
        return part_of(text, name, 0, self.name)

    @cached_property
    def reader(self) -> Tool:
        return Tool.own(self.name, self._read)

    def refusal(self, result_id: str, offset: int) -> str | None:
        if result_id not in self.texts:
            known = ", ".join(self.texts)
            return f"There is no result {result_id[:50]}. {ONLY_THIS_RUN} Those are: {known}."
        if not 0 <= offset < (size := len(self.texts[result_id])):
            return f"The offset must be from 0 to {size - 1}."
        return None

    @tool(read_only=True)
    def _read(self, result_id: str, offset: int) -> str:
        """Read on in a tool's result that was shortened. That tool is not called again.

        Args:
            result_id: As the note at the end of the shortened result gives it.
            offset: The number of characters to skip.
        """
        if refusal := self.refusal(result_id, offset):
            raise PermanentError(refusal)
        return part_of(self.texts[result_id], result_id, offset, self.name)
