"""Child runs in the sandbox. `engine/children` has the same stories on real services."""

import pytest
from engine.children.family_project import child, do, files, writes
from msgspec import structs
from support.system import write_files

from keylane import NotHappened
from keylane.engine.children.submits import MAX_DEPTH
from keylane.messages.traces import Trace, step_span_id
from keylane.testing import Sandbox
from keylane.testing.sandbox_run import SandboxRun
from keylane.testing.script import Script


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_files(folder := tmp_path_factory.mktemp("family"), files())
    return folder


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD", str(tmp_path))
    return tmp_path


@pytest.fixture
def box(folder, world):
    return Sandbox(folder)


def test_check_warns_of_a_child_that_cannot_start(project):
    code = """
    async def flow(run, payload):
        await run.agent("flow", {})
        await run.start(name="folw")
        run.start("flow")
    """
    assert [each.cause for each in Sandbox(project(code)).project.warnings] == [
        "this run.start will fail: no agent is named 'folw'; did you mean 'flow'?",
        "this run.start is not awaited, so it starts nothing",
    ]


def test_a_secret_is_not_sent_masked(sandbox):
    code = """
    from pydantic import SecretStr
    async def flow(run, payload):
        await run.start("flow", {"card": SecretStr("4242")})
    """
    assert "holds a secret" in sandbox(code).run("flow").error


def statuses(run):
    return [each.status for each in run.children]


def test_a_parent_gets_outputs_whole_and_passes_its_tenant_down(box):
    run = box.run(
        "parent",
        do(
            ["all", *(["agent", "doubler", {"n": n}] for n in range(3))],
            child(child(["context", "tenant"]), ["context", "parent_run_id"]),
            ["repr", "agent", "pricer", {"sku": "a", "price": "1.50"}],
            child(["big", 1_000_000], ["file", "report"]),
            tenant="acme",
        ),
    )
    doubled, context, typed, (text, file) = run.output
    assert (doubled, context) == ([0, 2, 4], [["acme"], run.id])
    assert typed == "Line(sku='a', price=Decimal('1.50'))"
    box.artifacts.delete_runs([each.id for each in run.descendants])
    assert (len(text), run.read(file), file["name"]) == (1_000_000, b"content", "report")


def test_a_replay_needs_nothing_of_a_completed_child(box):
    run = box.run("parent", do(child(["big", 100_000]), ["signal", "go"]))
    box.artifacts.delete_runs([run.children[0].id])
    box.memory.journals[run.children[0].id].clear()
    assert len(run.signal("go").output[0][0]) == 100_000


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (child(["fail_until", "x"]), "the child run of child failed: steps.fail_until failed"),
        (["agent", "chlid", {}], "no agent named 'chlid'; did you mean 'child'?"),
        (["start", "pricer", {"sku": "a"}], "pricer cannot take this payload: price: Field req"),
        (["agent", "child", {"a": "x" * 1_000_000}], "it has 1,000,008 bytes, and the limit is"),
        (["agent", "descend", {}], f"may be nested {MAX_DEPTH} deep"),
    ],
)
def test_a_parent_can_catch_what_goes_wrong(box, step, message):
    run = box.run("parent", do(["try", *step]))
    assert message in run.output[0]
    assert len(run.descendants) <= MAX_DEPTH


def test_children_of_one_key_take_turns(box, world):
    steps = [
        child(["write", f"{n}<"], ["sleep", 9 - n], ["write", f"{n}>"], key="k") for n in range(3)
    ]
    run = box.run("parent", do(["all", *steps]))
    assert writes(world) == ["0<", "0>", "1<", "1>", "2<", "2>"]
    assert round(run.elapsed) == 24


def test_a_child_that_nobody_awaits_may_queue_behind_its_parent(box, world):
    later = do(["write", "child"], key="k")
    run = box.run("parent", do(["start", "parent", later], ["signal", "go"], key="k"))
    assert statuses(run) == ["queued"]
    assert run.signal("go").output[0] == run.children[0].id
    assert (statuses(run), writes(world)) == (["completed"], ["child"])


def test_a_delayed_child_does_not_hold_its_lane_and_can_be_cancelled(box, world):
    starts = [["start", "child", do(["write", name], key="k"), 600] for name in ("a", "b")]
    run = box.run("parent", do(*starts, child(["write", "now"], key="k")))
    assert statuses(run) == ["queued", "queued", "completed"]
    run.children[0].cancel()
    assert writes(world) == ["now"] and statuses(run.wait(599))[1] == "queued"
    assert statuses(run.wait(2)) == ["cancelled", "completed", "completed"]
    assert writes(world) == ["now", "b"]


def test_delayed_children_may_follow_each_other_without_end(box):
    payload = do()
    for _ in range(MAX_DEPTH + 2):
        payload = do(["start", "child", payload, 60])
    run = box.run("parent", payload).wait(3600)
    assert [each.status for each in run.descendants] == ["completed"] * (MAX_DEPTH + 2)


WAITS = child(["undoing", ["write", "undone"], ["signal", "never"]])


@pytest.mark.parametrize("force", [False, True])
def test_a_cancel_reaches_the_children_that_are_awaited(box, world, force):
    free = ["start", "child", do(["signal", "go"])]
    run = box.run("parent", do(free, child(WAITS))).cancel(force=force)
    assert run.status == "cancelled"
    assert [each.status for each in run.descendants] == ["waiting", "cancelled", "cancelled"]
    assert writes(world) == ["undone"]


def test_a_parents_handlers_run_after_its_childrens(box, world):
    run = box.run("parent", do(["undoing", child(["write", "own"]), WAITS])).cancel()
    assert (run.status, run.error, writes(world)) == ("cancelled", None, ["undone", "own"])


def test_a_child_that_its_parent_drops_is_cancelled(box, world):
    run = box.run("parent", do(["within", 60, *WAITS], ["signal", "go"]))
    assert statuses(run) == ["waiting"]
    assert (run.wait(61).status, statuses(run)) == ("waiting", ["cancelled"])
    assert run.signal("go").output[0] == "too late"


def test_waiting_for_a_child_is_not_counted_toward_the_timeout(box):
    assert box.run("hasty", do(child(["sleep", 600]))).status == "completed"


def test_a_parent_that_times_out_cancels_its_child(box):
    vars(box.agents["hasty"].spec)["timeout"] = 0.3  # less than a project may have
    run = box.run("hasty", do(["all", child(["signal", "go"]), ["hold", "for ever"]]))
    assert (run.error, statuses(run)) == ("timed out after 0.3 s", ["cancelled"])


def test_a_cancelled_parent_can_undo_a_child_that_completed_all_the_same(box, world):
    def ask(n, *around):
        asked = child(["signal", "go"], agent="batcher", key="k", n=n)
        return box.run("parent", do([*around, *asked]), skip_sleeps=False)

    first, opener, joiner = ask(0), ask(1), ask(2, "keep")
    assert joiner.cancel().status == "waiting"
    first.children[0].signal("go")
    opener.children[0].signal("go")
    assert (joiner.status, joiner.error, writes(world)) == ("cancelled", None, ["undo[1,2]"])


def test_a_cancelled_parent_waits_for_a_child_no_longer_than_its_cancel_timeout(box, world):
    asked = [child(["signal", "go"], agent="batcher", key="k", n=n) for n in range(3)]
    *_, last = [box.run("parent", do(["undoing", ["write", "own"], each])) for each in asked]
    assert (last.cancel().wait(3000).status, writes(world)) == ("cancelled", ["own"])


def test_a_tools_output_that_cannot_keep_its_types_is_json(box):
    assert box.run("parent", do(["repr", "agent", "quoter"])).output == ["{'size': 1}"]


def test_a_child_keeps_its_parents_trace(box):
    event = structs.replace(box.new_event("parent"), trace=Trace("a" * 32, True, "b" * 16))
    run = SandboxRun(box, event, box.payload_of(do(child())), Script()).advance()
    span = step_span_id(run.id, run.record.steps[0].asked.at)
    assert run.children[0].record.event.trace == Trace("a" * 32, True, span)


def test_a_parent_goes_on_when_its_childs_agent_is_renamed(box, world, tmp_path):
    run = box.run("parent", do(child(["write", "a"]), ["signal", "go"], child(["write", "b"])))
    renamed = files()
    agent = renamed.pop("agents/child.yaml").replace("name: child", "name: kid")
    write_files(tmp_path / "new", renamed | {"agents/kid.yaml": f"{agent}renamed_from: child"})
    box.deploy(tmp_path / "new")
    assert [it.record.event.agent for it in run.signal("go").children] == ["child", "kid"]
    assert run.retry().children == [] and writes(world) == ["a", "b"]


def test_a_cancelled_child_fails_its_step(box):
    run = box.run("parent", do(WAITS))
    run.children[0].cancel()
    assert run.error == "the child run of child did not complete: it was cancelled by test"


def test_lane_rules_answer_for_a_child(box):
    def three(agent):
        steps = [["try", *child(agent=agent, key="k", n=n)] for n in range(3)]
        return box.run("parent", do(["all", *steps])).output[0]

    assert [it == [] or "was dropped" in it for it in three("dropper")] == [True] * 3
    first, second, third = three("newest")
    assert first == third == [] and "was superseded by the run" in second
    assert three("batcher") == [[0], [1, 2], [1, 2]]
    assert three("restarter") == [[0, 1, 2]] * 3


def test_a_cancel_spares_a_run_that_has_other_events(box):
    def ask(n):
        return box.run("parent", do(child(["signal", "go"], agent="batcher", key="k", n=n)))

    first, opener, joiner, last = map(ask, range(4))
    opener.cancel(force=True)
    joiner.cancel(force=True)
    first.children[0].signal("go")
    opener.children[0].signal("go")
    assert last.output == [[1, 2, 3]]


def test_a_retry_repeats_no_child_and_no_write(box, world):
    steps = child(["write", "a"]), ["start", "child", do(["write", "b"])]
    run = box.run("parent", do(*steps, child(["write", "c"], ["fail_until", "fixed"])))
    again = run.retry()
    assert (run.status, again.status, statuses(again)) == ("failed", "failed", ["failed"])
    (world / "fixed").touch()
    last = again.retry()
    assert last.output == [["a"], run.children[1].id, ["c", None]]
    assert last.children[0].record.event.retry_of == again.children[0].id
    assert last.retry().children == [] and writes(world) == ["a", "b", "c"]


def test_a_retry_of_parallel_chains_asks_nothing(box, world):
    def chain(name, *last):
        steps = (child(["write", f"{name}{n}"]) for n in range(2))
        return ["undoing", ["sleep", 0], *steps, *last]

    both = ["all", chain("a", ["try", *child(["fail_until", "fixed"])]), chain("b", child())]
    run = box.run("parent", do(["write", "own"], both, ["fail_until", "fixed"]))
    (world / "fixed").touch()
    again = run.retry()
    assert (again.status, statuses(again), len(writes(world))) == ("completed", ["completed"], 5)


def test_a_retry_goes_on_with_the_children_that_the_failure_cancelled(box, world):
    slow = child(["write", "a"], ["sleep", 60])
    run = box.run("parent", do(["all", child(["fail_until", "fixed"]), slow]))
    assert statuses(run) == ["failed", "cancelled"]
    (world / "fixed").touch()
    assert run.retry().output == [[[None], ["a", None]]]
    assert writes(world) == ["a"]


def test_an_operators_retry_of_a_child_is_joined(box, world):
    run = box.run("parent", do(child(["fail_until", "fixed"], ["signal", "go"])))
    (world / "fixed").touch()
    by_hand, again = run.children[0].retry(), run.retry()
    assert (again.status, again.children) == ("waiting", [])
    by_hand.signal("go", 7)
    assert again.output == [[None, 7]]


def test_a_replan_joins_a_child_that_is_running(box, folder, tmp_path):
    run = box.run(
        "parent", do(child(["write", "a"]), ["all", child(["signal", "go"]), ["signal", "on"]])
    )
    changed = files()
    changed["workflows/family.py"] = changed["workflows/family.py"].replace(
        "async def obey(run, payload):\n",
        "async def obey(run, payload):\n    if 'parent_run_id' not in run.context:\n"
        "        await run.sleep(1)\n",
    )
    write_files(tmp_path / "changed", changed)
    box.deploy(tmp_path / "changed")
    assert run.signal("on").status == "quarantined"
    assert statuses(run.replan()) == ["completed", "waiting"]
    run.children[1].signal("go", 1).migrate()
    assert run.signal("on", 2).output == [["a"], [[1], 2]]


def test_a_retry_asks_whether_a_later_child_undid_an_earlier_one(box, world):
    saga = [
        "undoing",
        child(["write", "release"]),
        child(["write", "reserve"]),
        child(["fail_until", "x"]),
    ]
    run = box.run("parent", do(saga))
    (world / "x").touch()
    again = run.retry()
    assert (again.status, len(again.record.open_questions())) == ("waiting", 1)
    assert again.resolve(NotHappened()).status == "completed"
    assert writes(world) == ["reserve", "release", "reserve"]


@pytest.mark.parametrize("story", [{}, {"cancel": True}, {"retry": True}])
def test_a_crash_anywhere_in_a_family_does_no_harm(box, world, story):
    last = {"cancel": WAITS, "retry": child(["fail_until", "x"])}.get(
        next(iter(story), ""), child()
    )
    report = box.crash_test(
        "parent",
        do(["start", "child", do(["write", "late"]), 10], child(["write", "a"]), last),
        observe=lambda: writes(world),
        reset=lambda: (world / "writes").unlink(missing_ok=True),
        **story,
    )
    points = {crash.point[:2] for crash in report.crashes if crash.recovery != "(not reached)"}
    assert {
        ("agent child", "before the child is stored"),
        ("start child", "after the child is stored"),
        ("child: steps.write", "after the call, before its result is stored"),
    } <= points


def test_the_crash_test_finds_a_child_that_repeats_a_write(world, tmp_path):
    lying = files()
    lying["tools/steps.py"] = lying["tools/steps.py"].replace("@tool\n", "@tool(idempotent=True)\n")
    write_files(tmp_path / "lying", lying)
    with pytest.raises(AssertionError, match=r"child: steps\.write, after the call"):
        Sandbox(tmp_path / "lying").crash_test(
            "parent",
            do(child(["write", "a"])),
            observe=lambda: writes(world),
            reset=lambda: (world / "writes").unlink(missing_ok=True),
        )
