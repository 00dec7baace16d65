"""The agents under test. The project is written from this table, and the checker holds it to it."""

from typing import NamedTuple

LEASE_SECONDS = 3
MAX_ABANDONED_THREADS = 6


class Rate(NamedTuple):
    most: int
    seconds: int

    def __str__(self):
        return f"{self.most}/{self.seconds} seconds"


class Burst(NamedTuple):
    """The fields of `concurrency` that have these names."""

    debounce: float = 0
    max_wait: float = 0
    restart: bool = False
    max_events: int = 0


class Agent(NamedTuple):
    rule: str
    steps: tuple[str, ...]  # the destination's tools, each named after what it declares
    slots: int
    keys: int = 0
    share: int = 0  # of a hundred events
    checked: bool = False  # whether it has a deliverable check
    burst: Burst | None = None
    rate: Rate | None = None
    tenants: bool = False
    tenant_slots: int | None = None
    tenant_rate: Rate | None = None
    ranked: bool = False  # whether it has a `priority`
    workflow: str | None = None
    model: str | None = None  # with no workflow it is an LLM agent
    fallback: str | None = None
    together: bool = False

    @property
    def has_own_rules(self):
        """Its runs and its events are not one to one."""
        return bool(self.burst or self.together)


class Poison(NamedTuple):
    """It has an agent of its own, whose tool or workflow has its name."""

    status: str
    words: tuple[str, ...] = ()  # in its error, or else in its quarantine's reason and stack
    fatal: bool = False  # it ends its process, so it is quarantined, and the operator aborts it
    step: str | None = "read_only"  # what the next event of its key does, if there is one
    attempts: int = 5


POISONS = {
    "exits": Poison("failed", ("SystemExit",)),
    "spins": Poison("failed", ("did not yield",)),
    "gathers": Poison("failed", ("the line dropped",), step="undeclared"),
    "reports": Poison("completed"),
    "hangs": Poison("failed", ("took longer than",), step=None, attempts=10),
    "segfaults": Poison("cancelled", ("SIGSEGV", "in segfaults"), fatal=True),
    "backtracks": Poison("cancelled", ("froze", "in backtracks"), fatal=True),
    "isolated": Poison("failed", ("SIGSEGV",), attempts=2),
}
EVERY_KIND = ("read_only", "idempotent", "reconciled", "undeclared")
AGENTS = {
    "queue": Agent("queue", ("idempotent",), slots=300, keys=1000, share=40),
    "narrow": Agent("queue", ("undeclared",), slots=6, keys=40, share=2),
    "steps": Agent("queue", EVERY_KIND, slots=100, keys=300, share=8, checked=True),
    "drop": Agent("drop", ("undeclared",), slots=100, keys=200, share=25),
    "coalesce": Agent("coalesce", ("reconciled",), slots=100, keys=200, share=25),
} | {name: Agent("queue", (poison.step,), slots=10) for name, poison in POISONS.items()}

# Flow control. These agents have senders of their own, in `flow/scripts.py`.
TOOL_RATE = Rate(4, 2)  # as project/tools/limited.py declares it
PROVIDER_RATE = Rate(3, 2)
RETRY_AFTER_SECONDS = 4
_READS, _WRITES = ("read_only",), ("undeclared",)
_QUIET = Burst(debounce=1.5, max_wait=4)
_RESTARTS = Burst(restart=True, max_wait=4)
_ASKS = Agent("queue", _READS + _WRITES, 10, workflow="limits.ask", model="limited/answer")
FLOW = {
    "collect": Agent("collect", _WRITES, 10, burst=Burst(max_events=3), tenants=True),
    "quiet-collect": Agent("collect", ("idempotent",), 10, burst=_QUIET),
    "quiet-coalesce": Agent("coalesce", _WRITES, 10, burst=_QUIET),
    "restart-collect": Agent("collect", _WRITES, 10, burst=_RESTARTS, workflow="bursts.pay_each"),
    "restart-coalesce": Agent(
        "coalesce", ("reconciled",), 10, burst=_RESTARTS, workflow="bursts.pay_newest"
    ),
    "chat": Agent(
        "collect", _WRITES, 10, burst=_RESTARTS._replace(debounce=0.2), model="scripted/chat"
    ),
    "rated": Agent("queue", _READS, 20, rate=Rate(5, 2), tenants=True, tenant_rate=Rate(3, 2)),
    "capped": Agent("queue", _WRITES, 5, tenants=True, tenant_slots=2),
    "turns": Agent("queue", _READS, 1, tenants=True, ranked=True),
    "ranks": Agent("queue", _READS, 1, ranked=True),
    # These two share a tool's limit and a provider's. Only the first is ever answered with a 429.
    "falls-back": _ASKS._replace(fallback="scripted/answer"),
    "holds-on": _ASKS,
}

# Runs that work together. Their senders and their rules are in `together/`.
SIGNALS = "signals"  # the topic whose records are signals for `payee`
TIP_SECONDS = 2
TICK_SECONDS = 2
MISSED_AFTER = 3
SCHEDULES = {"all": ("ticks", "ticks-too"), "latest": ("latest-tick",)}  # by their `catch_up`
TICKING = {agent for agents in SCHEDULES.values() for agent in agents}
CHILDREN = {"line": "family.line"} | dict.fromkeys(("part", "triggered", "delayed"), "family.leaf")
_WORKFLOWS = {"parent": "family.parent", "payee": "keyed.payee", "tally": "keyed.tally"}
_WORKFLOWS |= CHILDREN | dict.fromkeys(sorted(TICKING), "keyed.tick")
_JOINS = Agent("queue", _READS + _WRITES, 10, together=True)
TOGETHER = {name: _JOINS._replace(workflow=workflow) for name, workflow in _WORKFLOWS.items()}
TOGETHER["desk"] = _JOINS._replace(model="scripted/desk")
AGENTS |= FLOW | TOGETHER
SOURCES = [name for name in AGENTS if name not in CHILDREN.keys() | TICKING] + [SIGNALS]
NEW_NAMES = {name: f"new-{name}" for name in AGENTS}  # after the `rename` fault
ORIGINALS = {new: name for name, new in NEW_NAMES.items()}
