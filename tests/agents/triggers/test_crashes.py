"""Triggers from every place, each held at its own point, and one `kill -9` that hits them all."""

import json
from collections import Counter

import pytest
from agents.triggers.trigger_project import FILES, ask
from support.chats import Chats, Held
from support.provider import calls, says
from support.waiting import wait_until

CALLERS = ("task", "thread", "isolated", "reading", "surrounded")


@pytest.mark.outage
def test_no_kill_starts_a_second_child(services, tmp_path):
    answered = Held(says("lost"))

    def reply(request):
        payload = json.loads(request.texts[0])
        if request.roles == ["user"]:
            return calls(*(("trigger_agent", each) for each in payload["asks"]))
        if not (world.world / "gate").exists():
            return answered(request)
        return says(f"[{','.join(request.texts[2:])}]")

    with Chats(services, tmp_path) as world:
        world.write(FILES)
        world.script("model", reply)
        world.start("router", "scheduler", wait=False)
        worker = world.start("worker")

        def asks(**more):
            """An awaited child, and one that nobody awaits."""
            payload = {"n": len(sent), **more}
            unawaited = ask("echo", {"n": len(sent)}, wait_for_response=False)
            return [ask("echo", payload, timeout_seconds=600), unawaited]

        sent = []
        for agent in (*CALLERS, "model"):  # the kill comes while it waits for its child
            sent.append(world.send(agent, asks=asks(gate="gate")))
        sent[-1].reaches("waiting")
        for agent in (*CALLERS, "model"):  # and once it has its answer, but has not stored that
            sent.append(world.send(agent, asks=asks(), then="hang"))

        def children():
            return dict(world.db.execute("select run_id, parent from children").fetchall())

        answered.asked()
        wait_until(lambda: len([*world.world.glob("*.hanging")]) == len(CALLERS))
        wait_until(lambda: len(children()) == 2 * len(sent) + 2)  # two are middleware's
        before = children()
        worker.kill()
        (world.world / "gate").touch()
        answered.release()
        world.start("worker")

        for n, parent in enumerate(sent):
            output = parent.result()["output"]
            answers = json.loads(output) if isinstance(output, str) else output
            [awaited] = [each for each in answers if each.get("response", {}).get("n") == n]
            [unawaited] = [each for each in answers if "status" not in each]
            assert before[awaited["run_id"]] == before[unawaited["run_id"]] == parent.run_id
        after = children()
        assert len(after) == len(before) + 2  # and these are hooks'
        results = Counter(each["run_id"] for each in world.results(len(sent) + len(after)))
        assert results == Counter([*after, *(each.run_id for each in sent)])
