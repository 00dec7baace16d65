"""One deploy changes many agents, each in its own way, under their suspended runs."""

from types import SimpleNamespace

import pytest
from support.flows import approve, called, flow, signal, tokens
from support.provider import Provider
from support.system import LONG_LEASE, write_files
from support.world import TOOLS, World

from keylane.operations import control

CODE = """
    from tools.{module} import own

    async def flow(run, payload):
        await run.file(payload["file"])
        first = await run.call(own, "first")
        await run.signal("go")
        return [first, await run.call(write, "second")]
"""
OWN = """
    from tools.acts import write

    def own(what: str, context: dict):
        return write(what, context)
"""
MIGRATIONS = """
    from keylane import StoredStep

    def add_check(steps, payload):
        steps[1].result = "migrated"
        return [steps[0], StoredStep("tool", "acts.write", {"what": "check"}), *steps[1:]]

    def broken(steps, payload):
        raise ValueError("not thought through")
"""
NEW_END = {"code": ('"second"', '"second, changed"')}
NEW_START = {"code": ("        first =", '        await run.call(write, "check")\n        first =')}
NEW_ARGUMENT = {"code": ('own, "first"', 'own, "other"')}

# What the second deployment changes, and a part of the reason that the quarantine must give.
HARMFUL = {
    "code": (NEW_END, "workflow code changed"),
    "schema": ({"tool": ("what: str", "what: str | int")}, "schema of tool schema.own changed"),
    "model": ({"model": "scripted/b"}, "model changed from scripted/a to scripted/b"),
    "tools": ({"tools": ["acts.write"]}, "tool list changed"),
    "rules": ({"approval": {"tools": ["acts.write"]}}, "approval rules changed"),
    "secret": ({}, "the secret DROPPED_SECRET is not set"),
    "file": ({}, "file.txt changed"),
}
HARMLESS = {
    "comments": {"code": ('await run.signal("go")', "await run.signal('go')  # a comment")},
    "prompt": {"system_prompt": "Be brief."},
    "body": {"tool": ("return write", "what = what.lower()\n        return write")},
    "rotated": {},
    "untouched": {},
}
CHOICES = {"carry": NEW_END, "reshape": NEW_START, "replan": NEW_START, "other": NEW_ARGUMENT}
CHANGES = {name: change for name, (change, _) in HARMFUL.items()} | HARMLESS | CHOICES
CHANGES |= {"abort": NEW_END}
SECRETS = {"secret": ["DROPPED_SECRET"], "rotated": ["ROTATED_SECRET"]}


def agent(name, code=("", ""), tool=("", ""), **fields):
    fields = {"secrets": SECRETS.get(name, [])} | fields
    if name in ("model", "prompt"):
        fields = {"model": "scripted/a", "system_prompt": "Be kind."} | fields
    files = flow(name, CODE.format(module=name).replace(*code), **fields)
    return files | {f"tools/{name}.py": OWN.replace(*tool)}


@pytest.fixture(scope="module")
def deployed(services, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deploys")
    with Provider() as provider, World(services, folder, provider.env | LONG_LEASE) as world:
        second = folder / "second"
        write_files(second, {"tools/script.py": TOOLS.read_bytes(), "migrations/m.py": MIGRATIONS})
        for name, change in CHANGES.items():
            world.write(agent(name))
            world.write(agent(name, **change), second)
        world.write(agent("removed"))
        world.start("router", "scheduler", "health", wait=False)
        old = world.start("worker", env={"DROPPED_SECRET": "a", "ROTATED_SECRET": "a"})

        def send(agent, name=None, **payload):
            (file := folder / f"{name or agent}.txt").write_text("as it was")
            return world.send(agent, file=str(file), **payload)

        runs = {name: send(name) for name in [*CHANGES, "removed"]}
        runs |= {"stays": send("code", "stays"), "carry too": send("carry", "carry too")}
        for sent in runs.values():
            sent.reaches("waiting")
        runs["queued"] = send("abort", "queued", key=runs["abort"].key)
        runs["never started"] = send("removed", "never", key=runs["removed"].key)
        runs["never started"].show()
        (folder / "file.txt").write_text("edited")

        new = world.start("worker", directory=second, env={"ROTATED_SECRET": "b"})
        runs["fresh"] = signal(world, send("code", "fresh"))
        runs["fresh"].result()
        signal(world, runs["stays"]).result()
        assert old.stop() == 0
        for name in [*CHANGES, "carry too"]:
            signal(world, runs[name])
        yield SimpleNamespace(world=world, runs=runs, old=old, new=new)


def decide(deployed, name, choice, function=None):
    sent = deployed.runs[name]
    sent.reaches("quarantined")
    control.decide_quarantine(deployed.world.db, sent.run_id, choice, "ana", function)
    return sent


def test_new_runs_start_on_the_new_deployment_and_started_ones_stay_on_theirs(deployed):
    fresh, stays = deployed.runs["fresh"], deployed.runs["stays"]
    assert fresh.log("second, changed")[0]["node"] == deployed.new.address
    assert stays.log("second")[0]["node"] == deployed.old.address


@pytest.mark.parametrize("name", HARMFUL)
def test_a_change_that_matters_quarantines_and_is_named(deployed, name):
    sent = deployed.runs[name]
    [reason, *_] = sent.reaches("quarantined")["quarantine"]
    assert HARMFUL[name][1] in reason
    assert not sent.log("second") and not sent.log("second, changed")
    sent.judged("stuck")


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_change_does_not(deployed, name):
    sent = deployed.runs[name]
    assert sent.result()["output"] == ["first", "second"]
    assert [call["node"] for call in sent.log("first") + sent.log("second")] == [
        deployed.old.address,
        deployed.new.address,
    ]


def test_migrate_carries_many_runs_on(deployed):
    runs = [deployed.runs["carry"], deployed.runs["carry too"]]
    for sent in runs:
        sent.reaches("quarantined")
    assert len(deployed.world.json("runs", "migrate", "--agent=carry")) == 2
    for sent in runs:
        assert sent.result()["output"] == ["first", "second, changed"]
        assert len(sent.log("first")) == 1


def test_steps_that_no_longer_fit_need_a_migration_function(deployed):
    for function, reason in (
        (None, "step 1 was tool reshape.own, but the code now asks for tool acts.write"),
        ("m.broken", "the migration m.broken failed: ValueError: not thought through"),
        ("m.absent", "has no function 'absent'"),
    ):
        sent = decide(deployed, "reshape", "migrate", function)
        assert reason in sent.reaches("quarantined")["quarantine"][0]
    deployed.world.json("runs", "migrate", sent.run_id, "--with=m.add_check")
    assert sent.result()["output"] == ["migrated", "second"]
    assert [len(sent.log(what)) for what in ("check", "first", "second")] == [0, 1, 1]


def test_replan_starts_over_and_repeats_no_effect(deployed):
    sent = decide(deployed, "replan", "replan")
    called(sent, "check")
    assert signal(deployed.world, sent).result()["output"] == ["first", "second"]
    assert [len(sent.log(what)) for what in ("check", "first", "second")] == [1, 1, 1]


def test_after_a_replan_another_call_to_a_used_tool_needs_approval(deployed):
    sent = decide(deployed, "other", "replan")
    tokens(sent)
    sent.judged("waiting")
    assert not sent.log("other")
    approve(deployed.world, sent)
    assert signal(deployed.world, sent).result()["output"] == ["other", "second"]


def test_a_quarantined_run_keeps_its_key_until_it_is_aborted(deployed):
    sent, queued = deployed.runs["abort"], deployed.runs["queued"]
    sent.reaches("quarantined")
    assert queued.show()["behind"] == sent.run_id
    deployed.world.json("runs", "abort", sent.run_id)
    assert sent.result()["status"] == "cancelled"
    assert called(queued, "first")[0]["node"] == deployed.new.address


def test_the_runs_of_a_removed_agent_are_quarantined(deployed):
    for name in ("removed", "never started"):
        assert deployed.runs[name].reaches("quarantined")["quarantine"] == ["its agent was removed"]
    deployed.runs["removed"].judged("stuck")
    for name in ("never started", "removed"):
        assert decide(deployed, name, "abort").result()["status"] == "cancelled"
