"""What follows a request that failed: another attempt, the fallback, or nothing."""

from typing import Literal

from msgspec import Struct, structs

from keylane.engine.waits import MAX_WAIT_SECONDS
from keylane.journal.effects import backoff
from keylane.messages.conversations import Fault
from keylane.project.spec import AgentSpec

Move = Literal["retry", "fallback", "fail"]


class Tries(Struct, frozen=True):
    """How far one model call has come."""

    may_repair: bool
    on_fallback: bool = False
    failures: int = 0  # of the model that is being asked

    def model(self, spec: AgentSpec) -> str:
        model = (self.on_fallback and spec.fallback_model) or spec.model
        assert model
        return model

    def after(self, move: Move) -> "Tries":
        if move == "fallback":
            return structs.replace(self, on_fallback=True, failures=0)
        return structs.replace(self, failures=self.failures + 1)


def next_move(
    spec: AgentSpec, tries: Tries, fault: Fault, took: float, time_left: float | None
) -> tuple[Move, float, str]:
    """The move, the seconds to wait before it, and a remark for the error if it is the last."""
    options, failures = spec.retry_options, tries.failures + 1
    if spec.fallback_model and not tries.on_fallback:
        return "fallback", 0, ""
    if fault.kind == "overflow":
        advice = "Compression could not make it fit"
        if spec.type != "llm":
            advice = "Shorten the prompt"
        elif not spec.context_compression:
            advice = "Set `context_compression` to have the conversation summarised"
        return "fail", 0, f". {advice}."
    if fault.kind == "permanent":
        return "fail", 0, ""
    if failures >= options.attempts:
        return "fail", 0, f" (attempt {failures} of {options.attempts})"
    delay = 0.0
    if fault.kind != "invalid":  # the model is told what was wrong, so waiting adds nothing
        wish = min(fault.retry_after or 0, MAX_WAIT_SECONDS)
        delay = backoff(failures, options.initial_delay, options.max_delay, wish)
    if time_left is not None and delay + took >= time_left:
        return "fail", 0, " (no time was left for another attempt)"
    return "retry", delay, ""
