"""The time for which a suspended run is set."""

from support.system import write_files

from keylane.engine.execution import Execution
from keylane.testing import Sandbox


def test_a_timer_that_fires_just_as_its_run_is_suspended_is_not_lost(tmp_path, monkeypatch):
    settle = Execution._settle

    def settle_then_fire(execution, fault=None):
        settle(execution, fault)
        for step in execution.steps.values():
            step.wake()

    def soon(execution, fault=None):
        execution.loop.call_soon(settle_then_fire, execution, fault)

    agent = "name: nap\ndescription: Sleeps.\ntype: workflow\nworkflow: main.nap\n"
    code = "async def nap(run, payload):\n    await run.sleep(60)\n"
    write_files(tmp_path, {"agents/nap.yaml": agent, "workflows/main.py": code})
    monkeypatch.setattr(Execution, "_settle", soon)
    assert Sandbox(tmp_path).run("nap").status == "completed"
