"""The checker's rules for schedules. A tick is named by its second, which its run answers with."""

import re
from datetime import datetime

from chaos.agents import MISSED_AFTER, SCHEDULES, TICK_SECONDS
from chaos.records import grouped

TIME = re.compile(r"\d{4}-\d\d-\d\dT[\d:]{8}Z")


def _agents():
    return ((agent, catch_up) for catch_up, agents in SCHEDULES.items() for agent in agents)


def _runs(together, agent):
    return grouped((run for run in together.runs if run.agent == agent), lambda run: run.output)


def _skipped(together, agent):
    """The ticks that a verdict says were skipped."""
    ticks = set()
    for id, alarm in together.alarms.items():
        if f":{agent}@" in id and id.endswith(":skipped") and alarm.verdict == "stuck":
            times = [int(datetime.fromisoformat(t).timestamp()) for t in TIME.findall(alarm.reason)]
            ticks.update(range(min(times), max(times) + 1, TICK_SECONDS))
    return ticks


def missing(records):
    together = records.together
    due = [second for second in range(*together.ticking) if second % TICK_SECONDS == 0]
    for agent, catch_up in _agents():
        ran = _runs(together, agent)
        reported = set() if catch_up == "all" else _skipped(together, agent)
        for second in due:
            if second not in ran and second not in reported:
                yield "tick_lost", f"{agent} has no run for {second}"
    for id, alarm in together.alarms.items():
        of = datetime.fromisoformat(TIME.search(id)[0]).timestamp()
        if id.endswith(":overdue") and alarm.verdict != "cancelled" and of < together.ticking[1]:
            yield "wrong_verdict", f"{id} is still {alarm.verdict}"


def check(history):
    together = history.records.together
    for agent, _ in _agents():
        skipped = _skipped(together, agent)
        for second, runs in _runs(together, agent).items():
            if second is None or second % TICK_SECONDS:
                yield "wrong_result", f"{agent} {runs[0].run_id} is of no tick: {runs[0].error}"
                continue
            if len(runs) > 1:
                yield "tick_twice", f"{agent} ran {second} as {[run.run_id for run in runs]}"
            if not any(call.done for call in history.calls.get((agent, "tick", second), ())):
                yield "effect_lost", f"{agent} completed {second} without its write"
            if runs[0].ended < second:
                yield "started_early", f"{agent} ran {second} before its time"
            if second in skipped:
                yield "wrong_verdict", f"{agent} ran {second}, which is reported as skipped"


def exercised(history):
    together = history.records.together
    ticks = _runs(together, SCHEDULES["all"][0]).items()
    return {
        "tick caught up": sum(bool(at) and runs[0].ended > at + MISSED_AFTER for at, runs in ticks),
        "tick skipped": len(_skipped(together, SCHEDULES["latest"][0])),
    }
