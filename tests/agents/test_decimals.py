"""A JSON number reaches a payload's `Decimal` as it was written, and all else as a float."""

from decimal import Decimal

import pytest
from msgspec import Raw
from support.system import write_files

from keylane.agents import payloads
from keylane.journal.values import Packed
from keylane.testing import Sandbox

CODE = """
    import dataclasses, json
    from decimal import Decimal
    from typing import Any
    from pydantic import BaseModel, Field
    from keylane import tool

    @dataclasses.dataclass(frozen=True, slots=True)
    class Line:
        price: Decimal | None
        note: Any

    class Order(BaseModel, extra="allow"):
        amount: Decimal = Field(alias="sum", strict=True)
        rate: float = 0
        to: str = ""
        lines: tuple[Line, ...] = ()
        rest: tuple[dict, Any] = ({}, None)

    @tool(read_only=True)
    def typed(payload: Order):
        loose = [payload.rate, payload.model_extra.get("more"), *payload.rest[0].values()]
        loose += [payload.rest[1], *(line.note for line in payload.lines)]
        assert {type(each) for each in loose} <= {float, int, type(None)}
        return [str(payload.amount), *(str(line.price) for line in payload.lines)]

    @tool(read_only=True)
    def untyped(payload):
        return repr(payload["sum"])

    async def flow(run, payload: Order):
        return await run.call(typed, payload)

    async def waits(run, payload: Order):
        said = await run.call(untyped, {"sum": str(payload.amount)})
        await run.sleep(60)
        return said
"""
MIDDLEWARE = """
    import json

    def before(content, context):
        payload = json.loads(content["parts"][0]["text"])
        payload["sum"] += payload.pop("fee", 0)
        return {"role": "user", "parts": [{"text": json.dumps(payload)}]}
"""
TOOL, FLOW = "type: tool, tool_name: shop.typed", "type: workflow, workflow: shop.flow"
AGENTS = {
    "tool": TOOL,
    "isolated": f"{TOOL}, isolation: process",
    "hooked": TOOL,
    "changed": TOOL,
    "flow": FLOW,
    "redacted": f"{FLOW}, guardrails: {{input: [{{type: pii, mode: redact}}]}}",
    "sequence": "type: sequential, agents: [flow]",
    "untyped": "type: tool, tool_name: shop.untyped",
    "waits": "type: workflow, workflow: shop.waits",
}
LONG = "12345678901234567.89"


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decimals")
    files = {
        "tools/shop.py": CODE,
        "workflows/shop.py": "from tools.shop import flow, waits",
        "middleware/changed.py": MIDDLEWARE,
        "hooks/hooked.py": "def before(tool_name, params, context):\n    return params",
        "connectors/in.yaml": "{mode: inbound, config: {topic: t}, agents: [tool]}",
    }
    for name, fields in AGENTS.items():
        files[f"agents/{name}.yaml"] = f"{{name: {name}, description: d, {fields}}}"
    write_files(folder, files)
    with Sandbox(folder) as sandbox:
        yield sandbox


@pytest.mark.parametrize("agent", [*AGENTS][:-2])
def test_a_decimal_gets_the_number_as_it_was_written(sandbox, agent):
    lines = '[{"price": 1.000000000000000001, "note": 0.50}, {"price": 19.90, "note": 1}]'
    others = '"rate": 0.10, "more": 2.50, "rest": [{"a": 1.10}, 1.20]'
    event = f'{{"sum": {LONG}, "lines": {lines}, {others}, "to": "ann@example.com"}}'
    run = sandbox.run(agent, Raw(event))
    assert run.output == [LONG, "1.000000000000000001", "19.90"], run.error


def test_what_middleware_changes_stays_changed(sandbox):
    assert sandbox.run("changed", Raw('{"sum": 1.50, "fee": 1}')).output == ["2.5"]


def test_an_untyped_payload_has_floats(sandbox):
    assert sandbox.run("untyped", Raw(f'{{"sum": {LONG}}}')).output == repr(float(LONG))


def test_a_decoded_record_keeps_its_digits_for_a_run(sandbox):
    event = sandbox.decode("in", b'{"sum": %b}' % LONG.encode())
    assert event == {"sum": float(LONG)}
    assert Decimal(*sandbox.run("tool", event).output) == Decimal(LONG)


@pytest.mark.parametrize("recorded", [True, False])
def test_an_open_run_goes_on_with_the_decimal_that_it_had(sandbox, monkeypatch, recorded):
    with monkeypatch.context() as before:
        before.setattr(payloads, "with_digits", lambda convert, value, _: convert(value), False)
        if not recorded:  # as 0.1.0
            before.setattr(payloads, "pack", lambda *_: Packed(b"null"))
        run = sandbox.run("waits", Raw('{"sum": 19.90}'))
    assert run.wait(60).output == "'19.9'", run.error
