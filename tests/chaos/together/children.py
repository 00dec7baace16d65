"""The checker's rules for child runs.

A family is a parent's event with all that descends from it. Its *members* are named by agent and
key, and a member has several runs only if it was retried.
"""

from operator import contains

from chaos.records import grouped

DELAY = 2  # as project/workflows/family.py has it
KEYS = "abc"
MEMBERS = {"parent": 1, "line": len(KEYS), "part": len(KEYS), "triggered": 1, "delayed": 1}


class Family:
    def __init__(self, event, attempts, children_of, records):
        self.event, self._records = event, records
        self.attempts = sorted(attempts, key=lambda run: run.ended)
        self.runs = list(attempts)
        for run in self.runs:
            self.runs += children_of.get(run.run_id, ())
        self.by_id = {run.run_id: run for run in self.runs}
        self.members = grouped(self.runs, lambda run: (run.agent, run.key))

    def of(self, agent):
        return [run for run in self.runs if run.agent == agent]

    def endings(self):
        """Each list of its parent's results that would be right."""
        event, together = self.event, self._records.together
        if event.fate != "retry":
            return [["cancelled" if event.fate else "completed"]]
        if (at := together.retries.get(event.key)) is None:  # a restore may take it off the list
            lost = any(together.forgot(run.ended) for run in self.attempts)
        else:
            lost = together.forgot(at) or together.was_on_its_way(at)
        endings = [["failed", "completed"], *([["failed"]] if lost else [])]
        if self.attempts and together.forgot(self.attempts[0].ended):
            endings.append(["failed", "failed"])  # its new first line fails as the old one did
        return endings

    def most_starts(self):
        """The retry of a run that a restore forgot asks anew. It may still repeat no write."""
        ends = (run.ended for run in self.runs if run.status != "completed")
        return max(len(self.attempts), 1) if any(map(self._records.together.forgot, ends)) else 1

    def owes_delayed_child(self):
        """A cancel may come before it is asked for. A restore loses that of a run that ended."""
        together = self._records.together
        asked = self.of("line") or self.event.fate in (None, "retry")
        return asked and not any(together.forgot(run.ended) for run in self.attempts)


def _families(records):
    together = records.together
    children_of = grouped(together.runs, lambda run: run.context.get("parent_run_id"))
    return [
        Family(event, attempts, children_of, records) for event, attempts in together.of("parent")
    ]


def missing(records):
    for family in _families(records):
        key, statuses = family.event.key, [run.status for run in family.attempts]
        if statuses not in family.endings():
            errors = [run.error for run in family.attempts]
            yield "parent_stranded", f"{key} has the results {statuses}, with {errors}"
        if family.owes_delayed_child() and not family.of("delayed"):
            yield "child_lost", f"{key} has no delayed child"


def check(history):
    records, families = history.records, _families(history.records)
    for family in families:
        for rule in (_starts, _outputs, _cancels, _delays):
            yield from (
                (kind, f"{family.event.key} {case}") for kind, case in rule(family, history)
            )
    known = {run_id for family in families for run_id in family.by_id}
    for run in records.together.runs:
        if run.agent in MEMBERS and run.run_id not in known:
            yield "wrong_result", f"{run.agent} {run.run_id} is of no family"


def _starts(family, _):
    for member, runs in family.members.items():
        first = [run.run_id for run in runs if "retry_of" not in run.context]
        completed = [run.run_id for run in runs if run.status == "completed"]
        most = max(len(first), len(completed))
        if most > family.most_starts() or len(runs) > len(family.attempts or runs):
            yield "child_twice", f"has {member} as {[(run.run_id, run.status) for run in runs]}"


def _outputs(family, history):
    """A completed run has the very outputs of its children, each of which made its write."""
    for run in (run for run in family.runs if run.status == "completed"):
        wanted = {
            "parent": [*(("line", key) for key in KEYS), ("triggered", _own_key(family))],
            "line": [("part", run.key)],
        }.get(run.agent, [])
        outputs = [
            [
                child.output
                for child in family.members.get(member, ())
                if child.status == "completed"
            ]
            for member in wanted
        ]
        given = run.output["awaited"]
        if len(given) != len(wanted) or not all(map(contains, outputs, given)):
            yield "wrong_output", f"{run.run_id} has {run.output}, and its children {outputs}"
        if run.agent == "parent":
            others = {child.run_id for child in family.of("delayed")} - {run.output["delayed"]}
            if len(others) >= family.most_starts():
                yield "wrong_output", f"{run.run_id} was told another id than its delayed child's"
        elif not any(c.done and c.step == "undeclared" for c in _calls(family, run, history)):
            yield "effect_lost", f"{run.agent} {run.run_id} completed without its write"


def _own_key(family):
    return KEYS[family.event.serial % len(KEYS)]


def _calls(family, run, history):
    place = KEYS.index(run.key) if run.agent in ("line", "part") else 0
    return history.calls.get((run.agent, run.key, family.event.serial * len(KEYS) + place), ())


def _cancels(family, history):
    """An awaited child ends before its cancelled parent. One that nobody awaits is left alone."""
    for run in family.runs:
        parent = family.by_id.get(run.context.get("parent_run_id"))
        if run.agent == "delayed":
            if run.status != "completed":
                yield "child_lost", f"{run.run_id}, which nobody awaited, is {run.status}"
            continue
        outlived = parent and parent.status == "cancelled" and run.ended > parent.ended
        if outlived and not history.records.together.forgot(parent.ended):
            yield "child_outlived", f"{run.agent} {run.run_id} ended after {parent.run_id}"


def _delays(family, history):
    for run in family.of("delayed"):
        for call in _calls(family, run, history):
            if call.began < family.event.sent + DELAY * 10**9:
                yield "started_early", f"{run.run_id} began before its delay was over"


def exercised(history):
    families = _families(history.records)

    def count(agent, status, retried=False):
        return sum(
            run.status == status and ("retry_of" in run.context) == retried
            for family in families
            for run in family.of(agent)
        )

    return {
        "fan-out": count("parent", "completed"),
        "delayed child": count("delayed", "completed"),
        "triggered child": count("triggered", "completed"),
        "cancelled grandchild": count("part", "cancelled"),
        "retried child": count("line", "completed", retried=True),
    }
