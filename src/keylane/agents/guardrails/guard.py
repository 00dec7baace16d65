"""One agent's guardrails, as steps. These methods run on the replay loop.

The record says which were asked for, as long as it reaches, and each outcome says what follows
from it. So a deploy that changes the rules changes only what a run has yet to check.
"""

from collections.abc import Awaitable, Callable, Iterator
from functools import cached_property, partial
from typing import Any

import msgspec
import structlog
from msgspec import structs

from keylane import metrics
from keylane.agents.guardrails import custom, judges, rules
from keylane.agents.guardrails.rules import Violation
from keylane.agents.guardrails.subject import Subject
from keylane.agents.llm.loop import Chat
from keylane.agents.llm.output_schema import misfit_of
from keylane.agents.llm.prompts import fill, named_in
from keylane.agents.steps import Steps
from keylane.engine.state.copies import with_state
from keylane.engine.step import Abandoned, CutOff, Step
from keylane.journal.guardrails import BLOCKED_BY, Finding
from keylane.journal.redactions import KIND, Redactions
from keylane.journal.values import decode, encode
from keylane.project.annotations import ORIGIN
from keylane.project.fields.guardrails import Direction, Guardrails, Rule
from keylane.project.model import Agent

RESCAN = "(after middleware)"  # no rule can have this name
REJECTIONS = {"input": "This request was blocked.", "output": "The response was blocked."}
_NONE = Guardrails()

Check = Callable[[Step], Awaitable[Violation | None]]
log = structlog.get_logger()


class Guard:
    block: Finding | None = None
    chat: Chat | None = None  # whose turn waits for the output guardrails

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self._section = steps.agent.spec.guardrails or _NONE

    @property
    def checks_output(self) -> bool:
        if not self.steps.replay.upcoming():
            return bool(self._section.output)
        return self._stored("output") is not None

    async def check_input(self) -> None:
        """Leaves the redacted payload in `steps.input`."""
        for name, rule in self._due("input"):
            finding = await self._check("input", name, rule, self._input())
            self.steps.redactions.add(finding.removed)
            if finding.outcome == "redacted":
                self.steps.input = encode(finding.value, "the payload")

    async def rescan(self, given: Callable[[], Any], by_middleware: bool) -> Any:
        """Middleware has the whole payload, and may have given a value another form.

        `given` makes the content or the payload that the agent is about to get. Returns what is
        left of that, or None if nothing is removed.
        """
        steps = self.steps
        sections = (each.spec.guardrails or _NONE for each in (steps.agent, *steps.outer))
        redacting = [rule for each in sections for rule in each.input if rule.mode == "redact"]
        in_prompts = self._in_prompts() if redacting else {}
        wanted = redacting and (by_middleware or in_prompts)
        if not (self._stored("input") == RESCAN if steps.replay.upcoming() else wanted):
            return None

        subject = self._subject(given(), is_content=steps.agent.spec.type == "llm")

        async def check(step: Step) -> Violation | None:
            entities = {entity for rule in redacting for entity in rule.entities}
            beside, known = Subject(in_prompts, None), dict(steps.redactions.removed)
            scan = partial(rules.personal_data, redact=True, beside=beside, known=known)
            found: Violation | None = await step.invoke(scan, (subject, entities))
            return found

        finding = await self._ask("input", RESCAN, next(iter(redacting), None), check)
        steps.redactions.add(finding.removed)
        return finding.value

    async def check_output(self, response: Any) -> Any:
        """Returns the response, or the rejection. The session then gets its turn."""
        removed = Redactions()
        for name, rule in self._due("output"):
            subject = self._subject(decode(encode(response, "the output")))
            finding = await self._check("output", name, rule, subject)
            removed.add(finding.removed)
            response = finding.value if finding.outcome == "redacted" else response
        chat, self.chat = self.chat, None
        if chat:
            await chat.save(self.block.message if self.block else removed.text(chat.text))
        return self.block.message if self.block else response

    def _due(self, direction: Direction) -> Iterator[tuple[str, Rule | None]]:
        """Until one blocks. A name has no rule if a deploy has removed that."""
        left, done = self._section.rules(direction), {RESCAN}
        while not self.block:
            stored = self.steps.replay.upcoming()
            name = self._stored(direction) if stored else next(iter(left), None)
            if name is None or name in done:
                return
            done.add(name)
            yield name, left.pop(name, None)

    def _stored(self, direction: Direction) -> str | None:
        """The rule whose step the record has next, if it is one of these."""
        stored, own = self.steps.replay.upcoming(), self._step_name(direction, "")
        prefixes = {KIND: own, "model": judges.step_name(own)}
        prefix = stored and prefixes.get(stored.asked.kind)
        if stored and prefix and stored.asked.name.startswith(prefix):
            return stored.asked.name.removeprefix(prefix)
        return None

    def _step_name(self, direction: Direction, name: str) -> str:
        return f"{self.steps.name} {direction} {name}"

    async def _check(
        self, direction: Direction, name: str, rule: Rule | None, subject: Subject
    ) -> Finding:
        steps, violates = self.steps, None
        if steps.takes("model", rule and rule.is_judge):
            step_name = self._step_name(direction, name)
            violates = await judges.judge(steps, step_name, rule, subject, self._input())

        async def check(step: Step) -> Violation | None:
            assert rule
            if rule.is_judge:
                return judges.violation(rule, violates)
            if rule.type == "custom":
                return await custom.check(step, steps, steps.agent.custom_guardrails[name], subject)
            # The session keeps the model's own words, which middleware may have changed.
            reply = Subject(self.chat.text, None) if self.chat else None
            prompts = self._prompts() if rule.type == "system_prompt_leakage" else []
            found: Violation | None = await step.invoke(
                rules.check, (rule, subject, prompts, reply)
            )
            schema = _output_schema(steps.agent) if direction == "output" else None
            if found and found.removed and schema:
                found = await step.invoke(_within_schema, (found, subject.value, schema))
            return found

        return await self._ask(direction, name, rule, check)

    async def _ask(
        self, direction: Direction, name: str, rule: Rule | None, check: Check
    ) -> Finding:
        async def perform(step: Step) -> Finding:
            await step.boundary()
            finding = Finding(name, direction)
            if rule and (violation := await _violation(step, check)):
                finding = self._action(finding, rule, violation)
            if finding.outcome == "blocked":
                added = step.values.load(step.context) if step.context else {}
                added[BLOCKED_BY] = name
                stored = await step.values.store(added, "the context", exact=True)
                step.context = with_state(stored, step.context)
            agent, ids = self.steps.agent.name, step.recorder.log.ids
            metrics.GUARDRAILS.labels(agent, direction, name, finding.outcome).inc()
            if finding.outcome in ("warned", "blocked"):
                fields = {"guardrail": name, "direction": direction, "reason": finding.reason}
                log.warning(f"a guardrail {finding.outcome}", agent=agent, **ids, **fields)
            return finding

        outcome = await self.steps.replay.ask(KIND, self._step_name(direction, name), perform)
        finding = msgspec.convert(outcome, Finding)
        self.block = finding if finding.outcome == "blocked" else None
        return finding

    def _action(self, finding: Finding, rule: Rule, violation: Violation) -> Finding:
        finding = structs.replace(finding, reason=violation.reason, details=violation.details)
        if violation.removed:
            changes = {"removed": violation.removed, "value": violation.value}
            return structs.replace(finding, outcome="redacted", **changes)
        if rule.mode == "warn":
            return structs.replace(finding, outcome="warned", message=violation.message)
        messages = [rule.config.rejection_message, violation.message]
        if rule.type == "topic_restriction":
            messages.reverse()
        return structs.replace(
            finding,
            outcome="blocked",
            message=next(filter(None, messages), REJECTIONS[finding.direction]),
            fail_run=rule.config.fail_run,
            run_after=self._section.run_after_on_block,
        )

    @cached_property
    def _kafka(self) -> Any:
        return decode(self.steps.execution.record.payload).get(ORIGIN)

    @cached_property
    def _origins(self) -> list[Any]:
        return [decode(each).get(ORIGIN) for each in self.steps.execution.record.collected_payloads]

    def _subject(self, value: Any, is_content: bool = False) -> Subject:
        return Subject(value, self._kafka, is_content, self._origins)

    def _input(self) -> Subject:
        return self._subject(decode(self.steps.input))

    def _templates(self) -> list[str]:
        return [each.spec.system_prompt or "" for each in self.steps.agent.with_members()]

    def _in_prompts(self) -> dict[str, Any]:
        """The fields of the context that a system prompt names."""
        text, context = "\n".join(self._templates()), self.steps.context()
        return {
            name: each for name, each in named_in(text, context).items() if f"{{{name}}}" in text
        }

    def _prompts(self) -> list[str]:
        """Filled and not: a long value must not hide a leak of the rest."""
        context = self._in_prompts()
        forms = context, dict.fromkeys(context, "")
        return [fill(template, form) for template in self._templates() for form in forms]


def _output_schema(agent: Agent) -> dict[str, Any] | None:
    """A sequence's output is its last member's."""
    return _output_schema(agent.members[-1]) if agent.members else agent.output_schema


def _within_schema(redaction: Violation, whole: Any, schema: dict[str, Any]) -> Violation:
    """It blocks if what is left no longer fits. Middleware may have made another shape before."""
    misfit = misfit_of(redaction.value, schema)
    if not misfit or misfit_of(whole, schema):
        return redaction
    why = f"redacted, it would not fit the output schema: {misfit.public}"
    return Violation(f"{redaction.reason}; {why}")


async def _violation(step: Step, check: Check) -> Violation | None:
    """A guardrail that fails counts as one."""
    try:
        return await check(step)
    except Abandoned:
        raise
    except CutOff as cut:
        await step.boundary()  # if the run is ending or moving on, this step is not to finish
        return Violation(f"it failed: {cut}")
    except Exception as error:
        return Violation(f"it failed with {type(error).__name__}")
