"""A deploy under waiting runs: its preview, a migration in advance, and `on_deploy: replay`."""

from support.flows import flow, signal
from support.system import LONG_LEASE, write_files
from support.waiting import wait_until
from support.world import TOOLS, World

from keylane.engine.deploys import FITS

CODE = """
    async def flow(run, payload):
        await run.call(write, "first")
        await run.signal("go")
        if payload.get("long"):
            await run.call(write, "middle")
            await run.signal("go")
        return "old"
"""
LATER = CODE.replace('"old"', 'await run.call(write, "new")')
EARLIER = LATER.replace('"middle"', '"other"')


def test_a_preview_says_what_the_deploy_then_does(services, tmp_path):
    with World(services, tmp_path, LONG_LEASE) as world:
        following = tmp_path / "next"
        write_files(following, {"tools/script.py": TOOLS.read_bytes()})
        world.write(flow("same", CODE) | flow("added", LATER), following)
        world.write(flow("replays", EARLIER, on_deploy="replay"), following)
        for name in ("same", "added", "replays", "removed"):
            world.write(flow(name, CODE))
        world.start("router", "scheduler", "health", wait=False)
        old = world.start("worker")
        same, removed, fits = (world.send(name) for name in ("same", "removed", "replays"))
        added = [world.send("added") for _ in range(3)]
        misfit = signal(world, world.send("replays", long=True))
        misfit.judged("waiting")
        for sent in (same, removed, fits, *added, misfit):
            sent.reaches("waiting")
        world.send("same", key=same.key).show()
        wait_until(
            lambda: len(misfit.show()["steps"]) == 4 and misfit.show()["status"] == "waiting"
        )
        stored = world.db.execute("select count(*) from journal").fetchone()

        groups = world.json("deployments", "preview", following)
        found = {(it["agent_name"], it["outcome"]): (it["runs"], it["reasons"]) for it in groups}
        changed = ["workflow code changed", "workflows.added.flow changed", FITS]
        assert found.pop(("added", "quarantined")) == (3, changed)
        assert found.pop(("removed", "quarantined")) == (1, ["its agent was removed"])
        count, reasons = found.pop(("replays", "quarantined"))
        assert count == 1 and "no longer fit: step 2 was tool acts.write" in reasons[-1]
        assert found == {("same", "passes"): (2, []), ("replays", "passes"): (1, [])}
        said = world.cli("deployments", "preview", following).stdout
        assert said.startswith("Open runs: 8. Would pass: 3. Would be quarantined: 5.")
        assert world.db.execute("select count(*) from journal").fetchone() == stored
        assert len(same.log("first")) == 1

        world.start("worker", directory=following)
        assert old.stop() == 0
        assert signal(world, added[0]).reaches("quarantined")["quarantine"] == changed
        assert signal(world, misfit).reaches("quarantined")["quarantine"] == reasons
        assert signal(world, fits).result()["output"] == "new"
        assert world.json("runs", "migrate", "--agent=same") == []
        assert len(world.json("runs", "migrate", "--agent=added")) == 3
        assert world.json("runs", "migrate", "--agent=added") == []
        for sent in added[1:]:
            signal(world, sent)
        assert [sent.result()["output"] for sent in added] == ["new"] * 3
        assert "quarantined" not in str(added[1].show()["history"])
