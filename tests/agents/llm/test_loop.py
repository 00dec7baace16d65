"""The agent loop: prompts, tools, approvals, retries and fallback."""

import json
import time

import pytest
from support.chats import Held
from support.provider import KEY, Response, calls, fails, says
from support.waiting import wait_until

from keylane.journal.entries import Artifact
from keylane.operations.control import cancel
from keylane.operations.waits import decide_approval

TOOLS = ["shop.*"]
GATED = {"tools": [{"shop.refund": "param.amount > 10"}]}
AGENTS = {
    "plain": {"system_prompt": "For {who} ({n}): {missing} {} {a b}", "temperature": 0.5},
    "raw": {},
    "shop": {"tools": TOOLS, "max_iterations": 4},
    "hooked": {"tools": TOOLS},
    "choosy": {"tools": ["shop.stock", {"shop.refund": "context.admin and input.text == 'go'"}]},
    "strict": {"tools": TOOLS, "approval": GATED},
    "lenient": {"tools": TOOLS, "approval": GATED | {"on_rejection": "continue"}},
    "shaped": {"output_schema": "count"},
    "retrier": {},
    "timed": {"timeout": 600},
    "hasty": {"retry_options": {"attempt_timeout": 0.3, "initial_delay": 0}},
    "primary": {"fallback_model": "scripted/second"},
    "renewing": {
        "system_prompt": "try {tries}",
        "retry_options": {"rerun_middleware": True, "initial_delay": 0},
    },
    "looper": {"tools": TOOLS, "health": {"stuck_after": 2}, "max_iterations": 10_000},
    "writer": {"type": "workflow", "workflow": "write.title", "system_prompt": "Be brief."},
    "chain": {"type": "sequential", "agents": ["raw", "raw"]},
}
FILES = {
    "tools/shop.py": '''
        import threading
        from keylane import StopProcessing, tool

        both = threading.Barrier(2)

        @tool(read_only=True)
        def stock(sku: str, context: dict, shelves: int = 1) -> int:
            """Count an item.

            Args:
                sku: The item's number.
            """
            return len(sku) * shelves

        @tool(read_only=True)
        def meet(name: str) -> str:
            both.wait(30)
            return name

        @tool(idempotent=True)
        def refund(amount: int) -> str:
            return f"refunded {amount}"

        def mail(to: str) -> str:
            if to == "nobody":
                raise ValueError("the line went dead")
            return "sent"

        @tool(read_only=True)
        def dump() -> str:
            return "x" * 100_000 + "the end"

        def finish():
            raise StopProcessing("stopped")
    ''',
    "hooks/hooked.py": """
        from keylane import AbortTool

        def before(tool_name, params, context):
            if tool_name == "mail":
                raise AbortTool("no mail today")
            return {"sku": "long-number"}

        def after(tool_name, params, result, context):
            return {"was": result}
    """,
    "middleware/hooked.py": "def after(response, context):\n    return response.upper()",
    "middleware/raw.py": "def after(response, context):\n    pass",
    "middleware/chain.py": "def after(response, context):\n    pass",
    "middleware/renewing.py": """
        import itertools
        tries = itertools.count(1)

        def before(content, context):
            context["tries"] = next(tries)
    """,
    "schemas/count.json": json.dumps(
        {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    ),
    "workflows/write.py": """
        async def title(run, payload):
            first = await run.generate("Name it")
            await run.sleep(0.05)
            return [first, await run.generate("Name it"), await run.generate("Again")]
    """,
}


def test_a_reply_is_the_output_and_its_tokens_are_counted(chats):
    model = chats.script("plain", [says("Hello \0 é", prompt_tokens=31)])
    result = chats.ask("plain", text="Hi", context={"who": "{n}", "n": [1]}).result()
    assert result["output"] == "Hello \0 é"
    used = {"input_tokens": 31, "output_tokens": 2, "total_tokens": 33}
    assert result["token_usage"].items() >= used.items()
    [request] = model.requests
    assert request.system == "For {n} ([1]): {missing} {} {a b}"
    assert (request.texts, request.body["temperature"]) == (["Hi"], 0.5)
    assert request.headers["authorization"] == f"Bearer {KEY}"
    metrics = chats.nodes[0].metrics()
    assert metrics.value("keylane_tokens_total", agent="plain", direction="input") == 31
    assert metrics.value("keylane_tokens_total", agent="plain", direction="output") == 2


def test_the_payload_is_the_message_and_members_of_a_sequence_pass_theirs_on(chats):
    model = chats.script("raw", [says("one"), says("two")])
    assert chats.answer("chain", order=7) == "two"
    assert json.loads(model.requests[0].texts[0])["order"] == 7
    assert json.loads(model.requests[1].texts[0]) == {"message": "one"}
    assert "temperature" not in model.requests[0].body


def test_tools_come_from_signatures_and_run_side_by_side(chats):
    together = calls(("meet", {"name": "a"}), ("meet", {"name": "b"}), ("stock", {"sku": "abc"}))
    model = chats.script("shop", [together, says("done")])
    assert chats.answer("shop") == "done"
    stock = model.requests[0].tools["stock"]
    assert stock["description"] == "Count an item."
    assert list(stock["parameters"]["properties"]) == ["sku", "shelves"]
    assert stock["parameters"]["properties"]["sku"]["description"] == "The item's number."
    assert model.requests[1].texts[2:] == ["a", "b", "3"]


def test_wrong_calls_go_back_to_the_model(chats):
    wrong = [("stock", {"sku": "a", "shelves": "many"}), ("nope", {}), ("stock", '{"sku": ')]
    model = chats.script("shop", [calls(*wrong, ("stock", "[1]")), says("sorry")])
    sent = chats.ask("shop")
    assert sent.result()["output"] == "sorry"
    results = model.requests[1].texts[2:]
    for result, cause in zip(
        results, ["shelves", "no tool named nope", "JSON", "JSON"], strict=True
    ):
        assert cause in result
    assert "tool" not in [step["kind"] for step in sent.show()["steps"]]


def test_calls_that_share_an_id_get_their_own_results(chats):
    twins = calls(("stock", {"sku": "a"}), ("nope", {}))
    for call in twins.body["choices"][0]["message"]["tool_calls"]:
        call["id"] = "same"
    model = chats.script("shop", [twins, says("done")])
    assert chats.answer("shop") == "done"
    assert model.requests[1].texts[2] == "1"


def test_a_conditional_tool_is_neither_offered_nor_run_unless_its_condition_holds(chats):
    model = chats.script("choosy", [calls(("refund", {"amount": 1})), says("ok")] * 2)
    chats.answer("choosy", text="go")
    chats.answer("choosy", text="go", context={"admin": True})
    assert [list(r.tools) for r in model.requests[::2]] == [["stock"], ["stock", "refund"]]
    assert "no tool named refund" in model.requests[1].texts[-1]
    assert model.requests[3].texts[-1] == "refunded 1"


def test_hooks_and_middleware(chats):
    model = chats.script("hooked", [calls(("stock", {}), ("mail", {"to": "a"})), says("done")])
    assert chats.answer("hooked") == "DONE"
    assert model.requests[1].texts[2:] == ['{"was":11}', "no mail today"]


def test_a_tool_can_stop_the_run(chats):
    model = chats.script("shop", [calls(("finish", {}), ("finish", {}))])
    assert chats.answer("shop") == "stopped"
    assert len(model.requests) == 1


def test_an_oversized_result_is_an_artifact_and_is_shortened(chats):
    model = chats.script("shop", [calls(("dump", {})), says("big")])
    sent = chats.ask("shop")
    sent.result()
    shown = model.requests[1].texts[-1]
    assert len(shown) < 17_000
    assert "shortened" in shown
    [step] = [step for step in sent.show()["steps"] if step["kind"] == "tool"]
    assert chats.artifacts.read_bytes(Artifact.parse(step["output"])).endswith(b'the end"')


def test_after_an_unknown_effect_another_call_to_the_tool_waits_for_an_operator(chats):
    script = [calls(("mail", {"to": "nobody"})), calls(("mail", {"to": "ana"})), says("done")]
    model = chats.script("shop", script)
    sent = chats.ask("shop")
    [effect] = sent.reaches("waiting")["effects"]
    assert (effect["state"], len(model.requests)) == ("unknown", 2)
    assert "the line went dead" in model.requests[1].texts[-1]
    chats.resolve(effect, happened=False)
    assert sent.result()["output"] == "done"
    assert model.requests[2].texts[-1] == "sent"


def test_two_gated_calls_are_decided_separately(chats):
    refunds = calls(*(("refund", {"amount": amount}) for amount in (20, 30, 5)))
    model = chats.script("lenient", [refunds, says("done")])
    sent = chats.ask("lenient")
    first, second = (wait["resume_token"] for wait in sent.reaches("waiting")["waits"])
    decide_approval(chats.db, second, False, "ana", reason="too much")
    decide_approval(chats.db, first, True, "ana")
    assert sent.result()["output"] == "done"
    approved, rejected, free = model.requests[1].texts[2:]
    assert (approved, free, len(model.requests)) == ("refunded 20", "refunded 5", 2)
    assert "too much" in rejected


def test_a_rejection_fails_the_run_by_default(chats):
    model = chats.script("strict", [calls(("refund", {"amount": 20}))])
    sent = chats.ask("strict")
    decide_approval(chats.db, sent.reaches("waiting")["waits"][0]["resume_token"], False, "ana")
    assert (sent.result()["status"], len(model.requests)) == ("failed", 1)


def test_an_output_is_held_to_its_schema(chats):
    model = chats.script(
        "shaped", [says("six"), says('{"n": "6"}'), says('```json\n{"n": 6}\n```')]
    )
    assert chats.answer("shaped") == {"n": 6}
    assert model.requests[0].body["response_format"]["type"] == "json_schema"
    assert model.requests[2].texts[1] == '{"n": "6"}'
    assert "$.n" in model.requests[2].texts[2]
    chats.script("shaped", lambda _: says("{}"))
    assert "does not fit the output schema" in chats.error("shaped")


def test_retry_after_is_honoured_in_a_wait_that_holds_no_slot(chats):
    model = chats.script("retrier", [fails(429, retry_after=1), says("now")])
    sent = chats.ask("retrier")
    assert sent.result()["output"] == "now"
    first, second = model.requests
    assert second.at - first.at >= 1
    assert first.body == second.body
    assert [receipt["state"] for receipt in sent.receipts("wait")] == ["open", "closed"]


@pytest.mark.parametrize("status", [400, 401, 403, 404, 422])
def test_a_permanent_error_is_not_retried(chats, status):
    model = chats.script("retrier", lambda _: fails(status, f"not with {KEY}"))
    error = chats.error("retrier")
    assert f"HTTP {status}" in error
    assert KEY not in error
    assert len(model.requests) == 1


@pytest.mark.parametrize(
    "reply",
    [
        fails(500),
        says(""),
        says(" \n"),
        says(None),
        says("half a sen", finish="length"),
        says("calling", finish="tool_calls"),
        calls(("", {})),
        Response({"choices": []}),
        Response(b"<html>", headers={"Content-Type": "text/html"}),
    ],
)
def test_an_unusable_reply_is_retried_and_never_completes_a_run(chats, reply):
    model = chats.script("retrier", lambda _: reply)
    assert "attempt 3 of 3" in chats.error("retrier")
    assert [request.texts for request in model.requests] == [["hello"]] * 3


def test_a_model_that_only_makes_malformed_calls_reaches_max_iterations(chats):
    model = chats.script("shop", lambda _: calls(("stock", "{")))
    assert "max_iterations (4)" in chats.error("shop")
    assert len(model.requests) == 4


def test_a_slow_request_is_cut_off_and_a_wait_past_the_timeout_is_not_begun(chats):
    chats.script("hasty", late := Held(says("too late")))
    assert "longer than 0.3 s (attempt 3 of 3)" in chats.error("hasty")
    late.release()
    chats.script("timed", lambda _: fails(429, retry_after=3600))
    assert "no time was left" in chats.error("timed")


def test_the_primary_gets_one_attempt_and_the_fallback_the_rest(chats):
    chats.script("primary", lambda _: fails(503, "first is down"))
    chats.script("second", lambda _: fails(500, "second is down"))
    error = chats.error("primary")
    asked = [r.model for r in chats.provider.requests if r.model in ("primary", "second")]
    assert asked == ["primary", "second", "second", "second"]
    assert "first is down" in error
    assert "second is down" in error
    chats.script("second", [says("here")])
    assert chats.answer("primary") == "here"


def test_middleware_can_run_again_before_a_retry(chats):
    model = chats.script("renewing", [fails(500), says("ok")])
    chats.answer("renewing")
    assert [request.system for request in model.requests] == ["try 1", "try 2"]


def test_generate_is_replayed_and_only_a_new_answer_is_progress(chats):
    model = chats.script("writer", [fails(500), says("A"), says("A"), says("B")])
    sent = chats.ask("writer")
    assert sent.result()["output"] == ["A", "A", "B"]
    assert sent.result()["token_usage"]["total_tokens"] == 36
    assert [(r.system, *r.texts) for r in model.requests[2:]] == [
        ("Be brief.", "Name it"),
        ("Be brief.", "Again"),
    ]
    first, same, other = (receipt["value"] for receipt in sent.receipts("progress"))
    assert first == same != other


def test_an_agent_that_repeats_one_call_is_stuck(chats):
    def again(_):
        time.sleep(0.1)  # a model's pace
        return calls(("stock", {"sku": "a"}))

    chats.script("looper", again)
    sent = chats.ask("looper")

    def loops():
        verdict = chats.verdicts().get(sent.run_id, {})
        return "no new progress" in verdict.get("reason", "") and verdict

    assert wait_until(loops)["verdict"] == "stuck"
    assert len({receipt["value"] for receipt in sent.receipts("progress")}) == 1
    cancel(chats.db, sent.run_id, "ana")
    assert sent.result()["status"] == "cancelled"
