"""kill -9 at each point of a loop with three tool calls. One run waits at each point."""

import json
from collections import Counter

import pytest
from support.chats import Chats, Held
from support.provider import calls, overflows, says
from support.waiting import wait_until, wait_until_blocking

from keylane.agents.llm.conversation import INSTRUCTIONS

TOOLS = ["charge", "mail", "ship"]
PLACES = ["before hook", "before effect", "after effect", "after hook"]
POINTS = [
    "before middleware",
    *(f"model {number}" for number in range(4)),
    *(f"{place} {tool}" for tool in TOOLS for place in PLACES),
    "summary",
    "repaired request",
    "saving",
    "after middleware",
]
FILES = {
    "tools/order.py": """
        import os, threading
        from pathlib import Path
        from keylane import Happened, NotHappened, tool

        def _file(context, name):
            return Path(os.environ["WORLD"], f"{context['payload']['at']}.{name}")

        def _pass(point, context):
            if point == context["payload"]["at"] and os.environ.get("DOOMED"):
                _file(context, "reached").touch()
                threading.Event().wait()

        def _act(name, context):
            _pass(f"before effect {name}", context)
            with _file(context, name).open("a") as effects:
                effects.write(context["operation_id"] + "\\n")
            _pass(f"after effect {name}", context)
            return name

        @tool(idempotent=True, settle=0)
        def charge(context):
            done = _file(context, "charge")
            if done.exists() and context["operation_id"] in done.read_text():
                return "charge"
            return _act("charge", context)

        def _find_mail(context):
            return Happened("mail") if _file(context, "mail").exists() else NotHappened()

        @tool(reconcile=_find_mail, settle=0)
        def mail(context):
            return _act("mail", context)

        def ship(context):
            return _act("ship", context)
    """,
    "hooks/clerk.py": """
        from tools.order import _pass

        def before(tool_name, params, context):
            _pass(f"before hook {tool_name}", context)

        def after(tool_name, params, result, context):
            _pass(f"after hook {tool_name}", context)
    """,
    "middleware/clerk.py": """
        from tools.order import _pass

        def before(content, context):
            _pass("before middleware", context)
            context["point"] = context["payload"]["at"]
            return {"parts": [{"text": context["point"]}]}

        def after(response, context):
            _pass("after middleware", context)
    """,
}


class Model:
    """Calls the three tools in turn, overflows, and answers. It holds one request of a run."""

    def __init__(self):
        self.asked = Counter()
        self.held = {point: Held(says("too late")) for point in POINTS}

    def __call__(self, request):
        if request.system == INSTRUCTIONS:
            point = request.texts[0].splitlines()[1].removeprefix("user: ")
            stage, reply = "summary", says("so far, so good")
        elif request.texts[0].startswith("A summary"):
            point, stage, reply = request.system, "repaired request", says("done")
        else:
            done = request.roles.count("tool")
            point, stage = request.system, f"model {done}"
            reply = calls((TOOLS[done], {})) if done < 3 else overflows()
        self.asked[point, stage] += 1
        if stage == "repaired request" and point == "saving":
            self.held[point](request)
        elif stage == point and self.asked[point, stage] == 1:
            return self.held[point](request)
        return reply


@pytest.fixture
def chats(services, tmp_path):
    with Chats(services, tmp_path) as chats:
        yield chats


def test_a_kill_at_any_point_repeats_no_finished_model_call_and_no_effect(chats):
    fields = {
        "tools": ["order.*"],
        "system_prompt": "{point}",
        "session": {"key": "input.at"},
        "context_compression": {"keep_recent_messages": 2},
    }
    chats.llm("clerk", **fields)
    chats.write(FILES)
    chats.script("clerk", model := Model())
    chats.start("router", "scheduler")
    doomed = chats.start("worker", env={"DOOMED": "1", "KEYLANE_LEASE_SECONDS": "4"})
    runs = {point: chats.ask("clerk", at=point) for point in POINTS}
    for point in POINTS:
        if "hook" in point or "effect" in point or "middleware" in point:
            wait_until((chats.world / f"{point}.reached").exists, what=point)
        else:
            model.held[point].asked()
    kill_while_saving(chats, doomed, model.held["saving"])

    # Settings that a resume allows to change must not make a replay take another path.
    changed = {"keep_recent_messages": 2, "max_prompt_tokens": 1_000_000}
    chats.llm("clerk", **fields | {"context_compression": changed, "temperature": 1})
    chats.start("worker")
    for point, happened in (("before effect ship", False), ("after effect ship", True)):
        run = runs[point]
        wait_until(lambda run=run: any(w["kind"] == "effect" for w in run.show()["waits"]))
        chats.resolve(run.show()["effects"][-1], happened, b'"ship"' if happened else None)

    stages = [*(f"model {number}" for number in range(4)), "summary", "repaired request"]
    for point, run in runs.items():
        result = run.result()
        assert (point, result["error"], result["output"]) == (point, None, "done")
        assert result["token_usage"]["total_tokens"] == 5 * 12
        for tool in TOOLS:
            assert len((chats.world / f"{point}.{tool}").read_text().split()) == 1, (point, tool)
        # Only a request that was in flight is made again.
        assert [model.asked[point, s] for s in stages] == [1 + (s == point) for s in stages], point
        assert chats.stored("clerk", point) == [point, "", "charge", "", "mail", "", "ship", "done"]
    for held in model.held.values():
        held.release()


def kill_while_saving(chats, worker, last_reply):
    """Kill the worker while its save waits for a lock. The save then commits, unrecorded."""
    db = chats.db
    with db.transaction():
        db.execute("select from sessions where key = %s for update", [json.dumps("saving")])
        last_reply.release()
        wait_until_blocking(db, "the save")
        worker.kill()
    wait_until(lambda: chats.session("clerk", "saving"), what="the dead worker's save")
