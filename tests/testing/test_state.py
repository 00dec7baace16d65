"""State per key, as people write it."""

import re
import runpy
import sys
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from textwrap import dedent, indent

import pytest
from support.system import write_files

from keylane import Happened
from keylane.project.problems import InvalidProject
from keylane.testing import Sandbox
from keylane.testing.points import AFTER_CALL

KEYED = "concurrency: {key: id}\nretry_options: {initial_delay: 0}\n"
STATE = KEYED + "state: true\n"
TOOLS = """
import collections, dataclasses, decimal, pydantic

class Cart(pydantic.BaseModel):
    items: list[str] = []

def act(code, context):
    seen.append(code)
    scope = globals() | {"context": context}
    exec(code, scope)
    return scope.get("result")

@tool(idempotent=True)
def do(code, context):
    return act(code, context)

@tool(read_only=True)
def look(code, context):
    return act(code, context)
"""
A = {"id": "a"}
ADD = "context['state']['n'] = context['state'].get('n', 0) + 1"
PUSH = "context['state'].setdefault('l', []).append({!r})"


@pytest.fixture
def flow(sandbox):
    def make(body, fields=STATE, more="", files=None):
        code = f"{TOOLS}{dedent(more)}\nasync def flow(run, payload):\n"
        return sandbox(code + indent(dedent(body), "    "), fields, files)

    return make


def test_it_carries_from_run_to_run_of_one_key_with_its_types(flow):
    box = flow("""
        state = run.state
        state["runs"] = state.get("runs", 0) + 1
        state.setdefault(7, {1: {"x"}})[1].add(payload["tag"])
        state.setdefault("cart", Cart()).items.append(payload["tag"])
        state["sum"] = state.get("sum", 0) + decimal.Decimal("0.10")
        del state["gone"]
    """)
    when = datetime(2027, 1, 1, tzinfo=UTC)
    box.set_state("flow", "a", {"gone": 1, "at": when})
    assert box.run("flow", A | {"tag": "p"}).status == "completed"
    assert box.run("flow", A | {"tag": "q"}).status == "failed"  # at the `del`, so nothing counts
    box.set_state("flow", "a", box.state("flow", "a") | {"gone": 1})
    box.run("flow", A | {"tag": "r"})
    state = box.state("flow", "a")
    assert state.pop("cart").items == ["p", "r"]
    assert state == {"at": when, "runs": 2, 7: {1: {"x", "p", "r"}}, "sum": Decimal("0.20")}
    assert box.state("flow", "b") == {}


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_a_workflow_and_its_tools_share_it_as_plain_python_would(flow, isolation):
    box = flow(
        """
        run.state = {"l": [{"k": 1}, {"k": 2}], "cart": Cart(), "old": [1], "x": 1}
        items, cart, old = run.state["l"], run.state["cart"], run.state["old"]
        second = items[1]
        await run.call(do, "s = context['state']; s['l'].pop(0); s['cart'].items.append('a')")
        await run.sleep(60)
        await run.call(do, "context['state']['old'] = []; del context['state']['x']")
        second["k"] += 1
        items.append(4)
        cart.items.append("b")
        run.context["state"]["y"] = 1
        await run.call(do, "context['state'] = context['state'] | {'z': context['state']['y']}")
        await run.call(do, "context.update(state={**context.get('state'), 'u': 1})")
        whole = await run.call(look, "result = context['state']")
        return [old, type(whole).__name__, whole == run.state]
        """,
        f"{STATE}isolation: {isolation}",
    )
    assert box.run("flow", A).output == [[1], "dict", True]
    state = box.state("flow", "a")
    assert state.pop("cart").items == ["a", "b"]
    assert state == {"l": [{"k": 3}, 4], "old": [], "y": 1, "z": 1, "u": 1}


def test_calls_side_by_side_all_count_or_the_run_fails(flow):
    box = flow("await asyncio.gather(*(run.call(do, code) for code in payload['do']))")
    box.run("flow", A | {"do": [PUSH.format(1), PUSH.format(2), ADD]})
    assert sorted(box.state("flow", "a")["l"]) == [1, 2]
    run = box.run("flow", A | {"do": [ADD, ADD + " "]})
    assert "changed state['n'] while another call or the workflow did" in run.error
    assert box.state("flow", "a")["n"] == 1


def test_an_attempt_that_fails_changes_nothing(flow):
    box = flow(
        f"""
        await run.call(do, "{ADD}\\nif len(seen) < 3: raise ValueError")
        try:
            await run.call(do, "{ADD}; raise PermanentError")
        except StepFailed:
            pass
        """
    )
    assert box.run("flow", A).status == "completed"
    assert box.state("flow", "a") == {"n": 1}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("['f'] = {'g': iter([])}", "at ['f']['g'], a value of type list_iterator"),
        ("['big'] = 'x' * 300_000", "the limit is 262,144. state['big'] takes 300,002"),
        ("['f'] = {'$artifact': 1, 'run_id': 'r', 'sha256': '0' * 64, 'size': 1}", "a file"),
    ],
)
@pytest.mark.parametrize("by", ["the workflow's change", "the change that workflows.main.do made"])
def test_what_cannot_be_kept_stops_the_next_call_but_no_handler(flow, seen, change, cause, by):
    line = f"run.state{change}"
    if "made" in by:
        line = f"await run.call(do, {f'''context['state']{change}'''!r})"
    box = flow(f"""
        run.state["kept"] = 1
        {line}
        try:
            await run.call(do, "'ship'")
        except StepFailed:
            await run.call(do, "'refund'")
    """)
    run = box.run("flow", A)
    assert run.status == "failed" and cause in run.error and by.split()[1] in run.error
    assert seen()[-1] == "'refund'" and "'ship'" not in seen()
    assert box.state("flow", "a") == {}


def test_a_run_with_no_key_may_read_but_not_change(flow):
    box = flow("run.state.update(payload['set'])")
    assert box.run("flow", {"set": {}}).status == "completed"
    assert "the event has no key at id" in box.run("flow", {"set": {"a": 1}}).error


def test_without_the_field_the_name_is_the_projects_own(flow):
    code = "await run.call(do, \"context['state'] = 'TX'\")\nreturn run.context['state']"
    assert flow(code, KEYED).run("flow", A).output == "TX"
    assert "needs `state: true`" in flow("run.state", KEYED).run("flow", A).error
    assert "must be a dict, not str" in flow(code).run("flow", A).error


def test_it_is_in_the_journal_once_and_in_nothing_that_is_shown(flow):
    box = flow(f"""
        for _ in range(10):
            await run.call(do, "{PUSH.format("private")}")
        logging.warning("%s %s", run.context, run.state["token"].get_secret_value())
        return await run.call(look, "context['state']; result = dict(context)")
    """)
    secret = sys.modules["workflows.main"].pydantic.SecretStr("hunter22")
    box.set_state("flow", "a", {"l": ["marker"] * 1000, "token": secret})
    run = box.run("flow", A)
    assert len(box.state("flow", "a")["l"]) == 1010
    assert "".join(box.memory.journals[run.id]).count("marker") == 1000
    shown = repr([run.show(), run.logs, run.receipts])
    assert run.logs and "marker" not in shown and "hunter22" not in shown
    assert "private" not in repr([run.show()["context"], run.output])


FAILING = """
    run.state["own"] = run.state.get("own", 0) + 1
    await run.call(do, payload["do"])
    await run.call(look, "assert seen.count('up') or not context['payload'].get('fails')")
"""


def test_a_retry_adds_its_inherited_changes_once_to_what_later_runs_stored(flow, seen):
    box = flow(FAILING)
    failed = box.run("flow", A | {"do": PUSH.format("first"), "fails": True})
    box.run("flow", A | {"do": PUSH.format("later")})
    again = failed.retry()
    seen().append("up")
    assert (again.status, again.retry().status) == ("failed", "completed")
    assert box.state("flow", "a") == {"own": 2, "l": ["later", "first"]}
    assert seen().count(PUSH.format("first")) == 1


def test_a_retry_asks_before_it_goes_on_without_a_stale_change(flow, seen):
    box = flow(FAILING)
    failed = box.run("flow", A | {"do": ADD, "fails": True})
    box.run("flow", A | {"do": ADD})
    box.run("flow", A | {"do": ADD})
    seen().append("up")
    retry = failed.retry()
    assert "changed state['n'], which has had another value" in retry.approvals[0]["message"]
    assert retry.reject().status == "failed" and box.state("flow", "a") == {"own": 2, "n": 2}
    assert retry.retry().approve().status == "completed"
    assert box.state("flow", "a") == {"own": 3, "n": 2}


def test_a_retry_does_not_take_an_equal_sum_in_text_for_its_own(flow, seen):
    box = flow(FAILING)
    add = "s = context['state']; s['sum'] = str(decimal.Decimal(s.get('sum', 0)) + 5)"
    failed = box.run("flow", A | {"do": add, "fails": True})
    box.run("flow", A | {"do": add})
    seen().append("up")
    assert [each["message"].count("state['sum']") for each in failed.retry().approvals] == [1]


def test_a_reopened_run_asks_before_it_drops_what_a_new_signal_changed(flow):
    box = flow("""
        from keylane import WaitTimeout

        try:
            run.state["sum"] = run.state.get("sum", 0) + await run.signal("paid", timeout=5)
        except WaitTimeout:
            pass
        run.state["last"] = run.id
    """)
    unpaid = box.run("flow", A).wait()
    for amount in (7, 10):
        box.signal("flow", "paid", amount, key="a")
    later = box.run("flow", A)
    reopened = unpaid.retry()
    assert reopened.status == "waiting" and "state['sum']" in reopened.approvals[0]["message"]
    assert reopened.reject().status == "failed"
    assert (allowed := reopened.retry().approve()).status == "completed"
    assert allowed.retry().status == "completed"  # its signal is no longer new
    assert box.state("flow", "a") == {"sum": 7, "last": later.id}


@pytest.mark.parametrize("copied", ["context.copy()", "copy.copy(context)"])
def test_a_shallow_copy_of_a_context_shares_it(flow, copied):
    box = flow(f"""await run.call(do, "import copy; {copied}['state']['n'] = 1")""")
    box.run("flow", A)
    assert box.state("flow", "a") == {"n": 1}


def test_no_chain_of_reopens_and_retries_counts_twice(flow, seen):
    box = flow(f"""
        run.state["own"] = number = run.state.get("own", 0) + 1
        await run.call(do, "{PUSH.format(1)}")
        await run.call(look, "{ADD}; assert 'down' not in seen")
        run.state[f"label {{number}}"] = run.state["last"] = run.id
        return number
    """)
    first, later = box.run("flow", A), box.run("flow", A)
    seen().append("down")
    failed = first.retry()
    seen().clear()
    last = failed.retry().retry()
    assert (failed.status, last.output) == ("failed", 1)
    labels = {"label 1": last.id, "label 2": later.id, "last": later.id}
    assert box.state("flow", "a") == {"own": 2, "l": [1, 1], "n": 2} | labels
    assert "the newer value stays" in last.logs[-1]["text"]


def test_a_cancel_changes_nothing_and_the_next_run_waits_for_the_key(flow):
    box = flow("""
        run.state[payload["name"]] = len(run.state)
        try:
            await run.signal("go")
        finally:
            run.state["ended"] = True
    """)
    runs = [box.run("flow", A | {"name": name}) for name in "xyz"]
    assert [run.status for run in runs] == ["waiting", "queued", "queued"]
    runs[0].cancel()
    runs[1].signal("go")
    assert box.state("flow", "a") == {"y": 0, "ended": True}
    box.set_state("flow", "a", {})
    assert runs[2].signal("go").status == "completed" and box.state("flow", "a") == {}


def test_a_stop_and_a_failed_check_complete_the_run(flow):
    check = "def done(output, context):\n    return context['state'] != {'own': 1, 'n': 1}"
    body = f"run.state['own'] = 1\nawait run.call(do, \"{ADD}; raise StopProcessing('no')\")"
    box = flow(body, STATE + "health: {deliverable: c.done}", files={"checks/c.py": check})
    run = box.run("flow", A)
    assert (run.output, run.delivered, run.recheck().delivered) == ("no", False, False)
    assert box.state("flow", "a") == {"own": 1, "n": 1}
    assert run.retry().status == "completed"
    assert box.state("flow", "a") == {"own": 1, "n": 1}


def test_it_expires_a_ttl_after_the_last_completed_run(flow):
    box = flow("await run.sleep(payload['for'])\nreturn run.state", KEYED + "state: {ttl: 100}")
    box.set_state("flow", "a", {"n": 1})
    assert [box.run("flow", A | {"for": it}).output for it in (500, 90)] == [{"n": 1}] * 2
    box.run("flow", {"id": "b", "for": 101})
    assert box.run("flow", A | {"for": 0}).output == {}


def test_a_rename_keeps_it_and_a_class_that_no_longer_fits_is_not_passed_over(flow, project):
    box = flow("run.state['cart'] = Cart(items=['a'])")
    box.run("flow", A)
    agent = "name: new\nrenamed_from: flow\ndescription: x\ntype: workflow\nworkflow: main.flow\n"
    code = "async def flow(run, payload):\n    return run.state"
    box.deploy(project(code, files={"agents/flow.yaml": agent + STATE.replace("id}", "no}")}))
    run = box.run("new", {"no": "a"})
    assert "no longer fits the code" in run.quarantine[0]
    assert run.migrate().output == {"cart": {"items": ["a"]}}
    assert "stored for a key at id, and not at no" in run.logs[0]["text"]


WRITES = """
def found(context):
    return Happened() if "booked" in seen else NotHappened()

def found_and_counted(context):
    if "counted" not in seen:
        return NotHappened()
    context["state"]["l"].append("counted")
    return Happened()

@tool(reconcile=found)
def book(context):
    items = context["state"]["l"]
    items.append("half")
    seen.append("booked")
    if context["payload"].get("raises"):
        raise ValueError

@tool(reconcile=found_and_counted)
def count(context):
    seen.append("counted")
    context["state"]["l"].append("counted")

def pay(context):
    seen.append(context["state"].get("email"))
"""


def test_a_crash_anywhere_leaves_the_same_state(flow, seen):
    body = f"""
        run.state["l"].append("own")
        await run.call(look, "{ADD}")
        await run.call(book)
        await run.sleep(5)
        await run.call(count)
        await run.call(pay)
    """
    box = flow(body, more=WRITES)
    box.set_state("flow", "a", {"l": []})
    report = box.crash_test("flow", A, reset=lambda: seen().clear())
    assert not report.not_compared and box.state("flow", "a") == {"l": []}
    lost = {it.point.step: it.recovery for it in report.crashes if it.point.moment == AFTER_CALL}
    assert lost["workflows.main.book"] == "needed an operator"
    assert lost["workflows.main.count"] == "reconciled"
    assert len([it for it in box.project.warnings if "may change the state" in str(it)]) == 1


@pytest.mark.parametrize(
    ("line", "changes"),
    [
        ("context['state']['n'] += 1", True),
        ("cart = context.get('state')['cart']; cart.add_item(1)", True),
        ("[it.update(a=1) for it in sorted(context['state']['l'])]", True),
        ("act(context['state']['l'], 1)", True),
        ("act('', context)", True),
        ("reply = open(context['state'].get('url').strip()); reply.close()", False),
        ("context['other'] = context['payload']['state']", False),
    ],
)
def test_check_tells_a_tool_that_changes_it_from_one_that_reads(flow, line, changes):
    tool = f"@tool(reconcile=lambda: None)\ndef write(context):\n    {line}\n"
    warnings = flow("await run.call(write)", more=tool).project.warnings
    assert any("may change the state" in str(each) for each in warnings) == changes


def test_so_does_one_in_a_retry_or_among_a_models_calls(flow, seen, tmp_path):
    event = A | {"do": PUSH.format(1), "fails": True}
    story = {"reset": lambda: seen().clear(), "retry": lambda: seen().append("up")}
    assert not flow(FAILING).crash_test("flow", event, **story).not_compared

    def model(messages):
        return {"add": {"price": 3}, "pay": {}} if messages[-1]["role"] == "user" else "done"

    chat = {"agents/chat.yaml": CHAT + KEYED, "tools/cart.py": SHOP["tools/cart.py"]}
    write_files(tmp_path / "chat", chat)
    box = Sandbox(tmp_path / "chat", model=model)
    box.set_state("chat", "a", {"total": 3})
    assert not box.crash_test("chat", A).not_compared


def test_the_crash_test_compares_it(flow, seen):
    box = flow("await run.call(do, \"context['state']['calls'] = len(seen)\")")
    with pytest.raises(AssertionError, match=r"changed state: \{'calls': 2"):
        box.crash_test("flow", A, reset=lambda: seen().clear())


def test_the_change_of_a_call_whose_outcome_was_lost_must_be_given(flow):
    box = flow("await run.call(book)", more=WRITES)
    box.set_state("flow", "a", {"l": [], "other": 1})
    run = box.run("flow", A | {"raises": True})
    assert run.status == "failed" and box.state("flow", "a")["l"] == []
    retry = run.retry().resolve(Happened())
    assert retry.status == "waiting" and "change of the state was lost" in str(
        retry.show()["waits"]
    )
    assert retry.resolve(Happened(), context={"state": {"l": ["whole"]}}).status == "completed"
    assert box.state("flow", "a") == {"l": ["whole"], "other": 1}
    assert "state" not in retry.show()["context"]


def counting(name, *arguments):
    return (
        f"def {name}({', '.join(arguments)}, context):\n"
        f"    context['state'].setdefault('l', []).append('{name} {arguments[0]}')\n"
    )


SHOP = {
    "agents/chat.yaml": "name: chat\ndescription: x\nmodel: openai/m\n"
    "system_prompt: 'Total {state.total} of {state.none}.'\n"
    "tools:\n- cart.add\n- cart.pay: context.state.total > 2\n",
    "agents/note.yaml": "name: note\ndescription: x\ntype: tool\ntool_name: cart.note\n"
    "retry_options: {rerun_middleware: true, initial_delay: 0}\n",
    "agents/both.yaml": "name: both\ndescription: x\ntype: sequential\nagents: [chat, note]\n"
    + STATE,
    "middleware/note.py": counting("before", "content") + counting("after", "response"),
    "hooks/chat.py": counting("before", "tool_name", "params"),
    "tools/cart.py": """
        from keylane import TransientError, tool
        tries = []

        def add(price: int, context):
            "Add."
            context["state"]["total"] = context["state"].get("total", 0) + price

        def pay(context):
            "Pay."
            context["state"]["total"] -= 1

        @tool(idempotent=True)
        def note(payload, context):
            tries.append(1)
            if len(tries) % 2:
                raise TransientError
            return context["state"]["total"]
    """,
}


def test_a_sequence_shares_it_with_models_hooks_middleware_prompts_and_conditions(tmp_path):
    def model(messages):
        if messages[-1]["role"] == "user":
            prompts.append(messages[0]["content"])
            return {"add": {"price": 3}, "pay": {}}
        return "done"

    prompts = []
    write_files(tmp_path, SHOP)
    box = Sandbox(tmp_path, model=model)
    assert [box.run("both", A).output for _ in range(2)] == [3, 5]  # at first it may not pay
    assert prompts == ["Total null of null.", "Total 3 of null."]
    hook, around = "before tool_name", ["before content", "after response"]
    assert box.state("both", "a")["l"] == [hook, *around, hook, hook, *around]


CHAT = SHOP["agents/chat.yaml"] + "state: true\n"


def test_a_models_write_counts_though_its_retry_does_not_ask_for_it_again(tmp_path):
    replies = iter([{"add": {"price": 3}}, None, "done", "done"])
    chat = {"agents/chat.yaml": CHAT + KEYED, "tools/cart.py": SHOP["tools/cart.py"]}
    write_files(tmp_path, chat)
    box = Sandbox(tmp_path, model=lambda _: next(replies) or 1 / 0)
    failed = box.run("chat", A)
    assert (failed.status, box.state("chat", "a")) == ("failed", {})
    assert failed.retry().retry().status == "completed"
    assert box.state("chat", "a") == {"total": 3}


def test_a_write_before_a_restart_counts_once(flow, tmp_path):
    rule = "concurrency: {key: id, on_conflict: collect, restart: true}\n"
    body = f"run.state['own'] = run.state.get('own', 0) + 1\nawait run.call(do, \"{ADD}\")\n"
    box = flow(body + "await run.call(look, '0')", rule + "state: true")
    runs = box.restart("flow", [A, A], during="look")
    assert [run.status for run in runs] == ["cancelled", "completed"]
    assert box.state("flow", "a") == {"own": 1, "n": 1}

    replies = iter([{"add": {"price": 3}}, "done", "done"])
    chat = {"agents/chat.yaml": CHAT + rule, "tools/cart.py": SHOP["tools/cart.py"]}
    write_files(tmp_path / "chat", chat)
    box = Sandbox(tmp_path / "chat", model=lambda _: next(replies))
    runs = box.restart("chat", [A, A], during="add")
    assert [run.status for run in runs] == ["cancelled", "completed"]
    assert box.state("chat", "a") == {"total": 3}


def test_children_of_one_key_take_turns_at_it(flow):
    agent = "name: top\ndescription: x\ntype: workflow\nworkflow: main.top\n"
    top = """
        async def top(run, payload):
            return await asyncio.gather(*(run.agent("flow", {"id": it}) for it in "aab"))
    """
    body = "n = run.state.get('n', 0)\nawait run.sleep(5)\nrun.state['n'] = n + 1\nreturn n"
    box = flow(body, more=top, files={"agents/top.yaml": agent})
    box.set_state("flow", "a", {"n": 5})
    assert box.run("top").output == [5, 6, 0] and box.state("flow", "a") == {"n": 7}


def test_the_manuals_example(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/state.md").read_text()
    write_files(tmp_path, dict(re.findall(r"```\w+\n# (\S+)\n(.*?)```", page, re.DOTALL)))
    monkeypatch.chdir(tmp_path)
    runpy.run_path("test_account.py")["test_the_balance_carries_over"]()


def test_check_wants_a_key_and_a_sequence_that_has_the_state(flow, tmp_path):
    with pytest.raises(InvalidProject, match="state belongs to a key, and flow has none"):
        flow("pass", "state: yes")
    files = {"agents/both.yaml": SHOP["agents/both.yaml"].replace("state: true", "")}
    write_files(tmp_path, SHOP | files | {"agents/chat.yaml": CHAT + KEYED})
    with pytest.raises(InvalidProject, match="give both `state: true`"):
        Sandbox(tmp_path)
