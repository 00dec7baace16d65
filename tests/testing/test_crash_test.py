"""The crash test passes what is safe, and names what is not."""

import pytest

ONE_CALL = """
    def found(text: str):
        return Happened(len(seen)) if text in seen else NotHappened()

    {declaration}
    def send(text: str):
        {body}
        return len(seen)

    async def flow(run, payload):
        await run.call(send, "a")
        await run.approval("Go on?")
        await run.sleep(60)
        return "done"
"""
APPEND = "seen.append(text)"
AFTER_CALL = "after the call, before its result is stored"


@pytest.mark.parametrize(
    ("declaration", "body", "recovery"),
    [
        ("@tool(read_only=True)", "pass", "called again"),
        ("@tool(idempotent=True)", "seen[:] = [text]", "called again"),
        ("@tool(reconcile=found)", APPEND, "reconciled"),
        ("", APPEND, "needed an operator"),
    ],
)
def test_an_honest_tool_passes_at_every_point(sandbox, seen, declaration, body, recovery):
    box = sandbox(ONE_CALL.format(declaration=declaration, body=body))
    report = box.crash_test("flow", approvals=True, **seen.watched)
    of_send = {c.point.moment: c.recovery for c in report.crashes if c.point.step.endswith("send")}
    assert of_send == {
        "before the attempt is stored": "resumed",
        "after the attempt is stored": recovery,
        AFTER_CALL: recovery,
        "after the checkpoint": "resumed",
    }
    waiting = [c.point.step for c in report.crashes if c.point.moment == "while waiting"]
    assert waiting == ["approval", "sleep"]
    assert "none did harm" in str(report)


@pytest.mark.parametrize("word", ["read_only", "idempotent"])
def test_a_wrong_declaration_is_caught(sandbox, seen, word):
    box = sandbox(ONE_CALL.format(declaration=f"@tool({word}=True)", body=APPEND))
    with pytest.raises(AssertionError) as failure:
        box.crash_test("flow", approvals=True, **seen.watched)
    text = str(failure.value)
    assert f"[1] workflows.main.send, {AFTER_CALL}:" in text and "[2]" not in text
    assert "changed destination: ['a', 'a'], instead of ['a']" in text
    assert f"send is declared {word}, so it was called again" in text
    assert "Declarations were trusted" in str(box.crash_test("flow", approvals=True))


def test_a_wrong_reconcile_is_caught_without_observing(sandbox):
    declaration = "@tool(reconcile=lambda: NotHappened())"
    box = sandbox(ONE_CALL.format(declaration=declaration, body=APPEND))
    crash = box.crash_test("flow", check=False).failures[0]
    assert crash.point.moment == AFTER_CALL
    assert "repeated effect" in crash.problems[0]


def test_a_changed_outcome_is_caught(sandbox, seen):
    box = sandbox("""
        @tool(idempotent=True)
        def create():
            known, seen[:] = bool(seen), ["it"]
            return "exists" if known else "created"

        async def flow(run, payload):
            return await run.call(create)
    """)
    crash = box.crash_test("flow", check=False, **seen.watched).failures[0]
    assert crash.problems == ["changed output: 'exists', instead of 'created'"]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("open(__file__).close()", "does I/O"),
        ("pathlib.Path('x').exists()", "does I/O"),
        ("datetime.datetime.now().year", "reads the clock"),
        ("time.time()", "reads the clock"),
        ("random.choice([1, 1])", "draws a random value"),
        ("uuid.uuid4()", "draws a random value"),
        ("time.sleep(0)", "blocks its worker"),
    ],
)
def test_impure_workflow_code_is_named_by_its_line(sandbox, line, advice):
    box = sandbox(f"async def flow(run, payload):\n    {line}\n")
    [problem] = box.crash_test("flow", check=False).problems
    assert problem.startswith(f"workflows/main.py:5 {advice}")


def test_state_outside_the_run_is_caught_when_the_replay_diverges(sandbox, seen):
    box = sandbox("""
        def send(number: int): ...

        async def flow(run, payload):
            seen.append(1)
            await run.call(send, len(seen))
    """)
    report = box.crash_test("flow", check=False, reset=seen.watched["reset"])
    assert "cannot be replayed" in report.failures[0].problems[0]


def test_times_ids_and_logging_raise_no_alarm_and_hide_no_duplicate(sandbox, seen):
    code = """
        @tool(idempotent=True)
        def send(context):
            entry = {"id": context["operation_id"], "what": "mail"}
            if entry not in seen or %s:
                seen.append(entry)

        async def flow(run, payload):
            import colorsys
            logging.getLogger().warning("sending")
            await run.call(send)
            number = random.Random(run.uuid().int).random()
            return {"at": run.now(), "number": number, "sent": True}
    """
    report = sandbox(code % False).crash_test("flow", **seen.watched)
    assert report.not_compared == ["output['at']", "output['number']", "destination[0]['id']"]
    assert not sandbox(code % True).crash_test("flow", check=False, **seen.watched).passed


def test_a_reset_that_does_not_reset_fails_the_test(sandbox, seen):
    box = sandbox(ONE_CALL.format(declaration="", body=APPEND))
    with pytest.raises(AssertionError, match=r"reset\(\) left \['a'\], not \[\]"):
        box.crash_test("flow", observe=seen, reset=lambda: None)


def test_a_write_that_raised_is_not_taken_for_one_that_did_not_happen(sandbox, seen):
    box = sandbox(ONE_CALL.format(declaration="", body=f"{APPEND}; raise OSError('answer lost')"))
    report = box.crash_test("flow", approvals=True, **seen.watched)
    [crash] = [each for each in report.crashes if each.point.moment == AFTER_CALL]
    assert crash.recovery == "waits for an operator"


def test_a_crash_test_lets_no_time_pass_for_the_sandbox(sandbox):
    box = sandbox(ONE_CALL.format(declaration="", body="pass"))
    waiting = box.run("flow")
    box.crash_test("flow", approvals=True)
    assert waiting.approve().output == "done"
