"""The fast path beside the engine, on a host that only notes what it is asked to store."""

import asyncio
import dataclasses
import json
import re
import threading
from decimal import Decimal
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import create_model

from keylane import PermanentError, clock, progress, tool
from keylane.calls.executor import CallExecutor
from keylane.journal.changes import End
from keylane.journal.values import arguments_digest
from keylane.messages.commands import Event
from keylane.messages.dispatch import Admit
from keylane.project import spec
from keylane.project.model import Agent
from keylane.project.renames import Names
from keylane.project.tools import Declaration, Tool
from keylane.worker import fast_path
from keylane.worker.executions import Executions
from keylane.worker.fast_path import SUPPORTED_FIELDS, FastPath, supports

TOOL_AGENT = {"name": "a", "description": "", "type": "tool", "tool_name": "t.f"}
DECLARATIONS = [{}, {"read_only": True}, {"idempotent": True, "settle": 3}, {"reconcile": print}]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=6,
)


def agent_of(function=lambda payload: None, declared=None, spec_type=spec.AgentSpec, **fields):
    def call(payload, context):
        return function(payload, context)

    return Agent(spec_type(**TOOL_AGENT, **fields), Tool.of(tool(**declared or {})(call)))


def admission(payload=None, **fields):
    event = Event(run_id="r", agent="a", lane="l", at=1, key="k", source_key=b"s", **fields)
    payload = msgspec.Raw(json.dumps(payload or {}).encode())
    return Admit(event=event, payload=payload, seq=3, state="ready", at=1)


class Bench(Executions):
    """One run of one agent. `on_engine` says whether the engine was ever given it."""

    on_engine = False

    def __init__(self, agent, executor):
        project = SimpleNamespace(deployment="d", agents={"a": agent}, typed_agents={"a"})
        self.changes, self.ended = [], asyncio.Event()
        host = SimpleNamespace(
            project=project,
            agents=project.agents,
            names=Names(),
            worker=7,
            lease=SimpleNamespace(valid=True),
            lease_seconds=1,
            max_journal_bytes=2**20,
            artifacts=None,
            read_on=None,
            executor=executor,
            now=clock.now,
            commit=self.commit,
            confirm_lease=lambda: asyncio.sleep(0),
        )
        super().__init__(host)
        self.fast = FastPath(host, self)

    def start(self, execution, claim):
        self.on_engine = True
        return super().start(execution, claim)

    def commit(self, change):
        self.changes.append(change)
        if isinstance(change.move, End):
            self.ended.set()
        (stored := asyncio.Future()).set_result(None)
        return stored

    async def trace(self):
        """All that was stored, in order, without times and random ids."""
        await self.ended.wait()
        checkpoints = [json.loads(each.checkpoint) for each in self.changes if each.checkpoint]
        records = [record for each in self.changes for record in each.outgoing]
        sent = [(topic, key.decode(), json.loads(value)) for topic, key, value in records]
        text = json.dumps([checkpoints, sent, msgspec.to_builtins(self.changes[-1].move)])
        ids = r'"(seed|operation_id|mark|value|at|started_at|ended_at)": "[^"]{16,}"'
        return re.sub(rf'{ids}|"(at|spent|not_before)": \d+', r"\1\2", text)


@pytest.fixture(scope="module")
def run():
    async def executor():
        return CallExecutor()

    with asyncio.Runner() as runner:
        calls = runner.run(executor())
        yield lambda test: runner.run(test(lambda agent: Bench(agent, calls)))
        calls.close()


async def on_both(bench, agent, admit):
    fast, engine = bench(agent), bench(agent)
    assert fast.fast.take(admit, [], 1, None)
    engine.start(engine.create([admit]), 1)
    assert await fast.trace() == await engine.trace()
    return fast


@given(st.sampled_from(DECLARATIONS), st.dictionaries(st.text(max_size=4), JSON), JSON)
def test_a_run_that_stays_on_the_fast_path_stores_what_the_engine_does(
    run, declared, payload, value
):
    async def test(bench):
        agent = agent_of(lambda *_: value, declared, health={"stuck_after": 9})
        assert not (await on_both(bench, agent, admission(payload))).on_engine

    run(test)


def test_a_decimal_gets_every_digit_and_the_calls_digest_is_that_of_floats(run):
    def total(payload: dict[str, Decimal]):
        return str(payload["sum"])

    async def test(bench):
        agent = Agent(spec.AgentSpec(**TOOL_AGENT), Tool.of(total))
        payload = msgspec.Raw(b'{"sum":1.000000000000000001}')
        fast = await on_both(bench, agent, msgspec.structs.replace(admission(), payload=payload))
        stored = await fast.trace()
        assert '"1.000000000000000001"' in stored and not fast.on_engine
        assert arguments_digest({"payload": {"sum": 1.0}}) in stored

    run(test)


def refuse(payload, context):
    raise PermanentError("no")


@pytest.mark.parametrize(
    "function",
    [
        refuse,
        lambda payload, context: context.update(note=1),
        lambda payload, context: progress("rows", 5),
        lambda payload, context: (1, 2),
        lambda payload, context: [object()],
    ],
)
def test_a_call_that_does_more_than_return_is_promoted_and_loses_nothing(run, function):
    async def test(bench):
        assert (await on_both(bench, agent_of(function), admission())).on_engine

    run(test)


def test_a_slow_call_is_promoted_in_flight_and_is_not_made_again(run):
    gate, calls = threading.Event(), []

    def slow(payload, context):
        calls.append(context["operation_id"])
        gate.wait()
        progress("rows", 5)
        return "late"

    async def test(bench):
        fast = bench(agent_of(slow))
        assert fast.fast.take(admission(), [], 1, None)
        while not fast.on_engine:
            await asyncio.sleep(0)
            fast.fast.promote_slow_runs(clock.now() + 1)
        gate.set()
        trace = await fast.trace()
        assert '"milestone": "rows"' in trace and '"output": "late"' in trace
        assert len(calls) == 1

    run(test)


@pytest.mark.parametrize("fields", [{"retry_of": "earlier"}, {"restored_at": 5}])
def test_an_event_with_an_unlisted_field_goes_to_the_engine(run, fields):
    async def test(bench):
        assert not bench(agent_of()).fast.take(admission(**fields), [], 1, None)

    run(test)


def test_an_agent_is_supported_only_if_every_field_that_it_sets_is_listed():
    defaults_file = {"model": "a/b", "session": True, "approval": {"owner": "ana"}}
    assert supports(agent_of(concurrency={"key": "k", "on_conflict": "drop"}, **defaults_file))
    for fields in ({"timeout": 9}, {"secrets": ["A"]}, {"health": {"deliverable": "a.b"}}):
        assert not supports(agent_of(**fields))
    for declared in ({"timeout": 1}, {"verify": print}):
        assert not supports(agent_of(declared=declared))
    for part in ("middleware_before", "middleware_after", "hook_before", "hook_after"):
        assert not supports(dataclasses.replace(agent_of(), **{part: print}))
    assert not supports(dataclasses.replace(agent_of(), approval_rules=[("t.f", None)]))


@pytest.mark.parametrize("value", [0, 5])
def test_a_field_that_is_added_later_is_never_skipped(monkeypatch, value):
    later = create_model("Later", __base__=spec.AgentSpec, new=(int | None, 1))
    monkeypatch.setitem(fast_path.SUPPORTED_FIELDS, later, SUPPORTED_FIELDS[spec.AgentSpec])
    assert supports(agent_of(spec_type=later))
    assert not supports(agent_of(spec_type=later, new=value))


def test_someone_has_decided_about_every_field():
    """A new field that is on by default differs from nothing, so only this would notice it."""
    fields = {Event: Event.__struct_fields__}
    fields |= {kind: kind.__dataclass_fields__ for kind in (Agent, Declaration)}
    for_the_engine = {
        Agent: "workflow members tools builtin_tools approval_rules middleware_before "
        "middleware_after hook_before hook_after deliverable output_schema workflow_code "
        "discoverable custom_guardrails after_takes_text",
        spec.AgentSpec: "workflow agents timeout secrets isolation guardrails state",
        spec.Concurrency: "restart",
        spec.Health: "deliverable",
        Declaration: "verify timeout undoes rate_limit",
        Event: "retry_of restored_at collected decided",
    }
    for kind, listed in SUPPORTED_FIELDS.items():
        decided = f"{listed} {for_the_engine.get(kind, '')}".split()
        assert sorted(decided) == sorted(fields.get(kind) or kind.model_fields)
