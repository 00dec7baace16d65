"""What is wrong with an agent's fields for bursts and limits, taken together with its defaults."""

from collections.abc import Iterator

from keylane.project.documents import YamlNode
from keylane.project.problems import Problem
from keylane.project.spec import AgentSpec, Concurrency

_BURST_MODES = "coalesce", "collect"
_CAP = "tenant", "max_concurrent_runs"


def flow_problems(spec: AgentSpec, node: YamlNode) -> Iterator[Problem]:
    if spec.concurrency:
        yield from _burst_problems(spec.concurrency, node)
    if (cause := _cap_out_of_reach(spec)) and _caps_contradict(spec, node):
        yield Problem(node.at(*_CAP), cause)


def flow_warnings(spec: AgentSpec, node: YamlNode) -> Iterator[Problem]:
    if cause := _cap_out_of_reach(spec):
        yield Problem(node.at(*_CAP) if _is_own(node, *_CAP) else node.at("name"), cause)


def _is_own(node: YamlNode, *path: str) -> bool:
    """Whether the agent's file has the field, and not a `_defaults.yaml`."""
    return node.at(*path).file == node.place.file


def _burst_problems(rule: Concurrency, node: YamlNode) -> Iterator[Problem]:
    """A default that would do nothing for this agent is no problem: it is there for others."""
    mode = rule.on_conflict
    actual = (
        f"this agent's is {mode}{'' if 'on_conflict' in rule.model_fields_set else ' by default'}"
    )

    def problem(field: str, cause: str) -> Problem:
        place = node.at("concurrency", field)
        if _is_own(node, "concurrency", field):
            return Problem(place, f"concurrency.{field} {cause}")
        way_out = f"it comes from {place}, and `{field}: null` here leaves it out"
        here = node.at("concurrency") if _is_own(node, "concurrency") else node.at("name")
        return Problem(here, f"concurrency.{field} {cause}; {way_out}")

    def written(field: str) -> bool:
        return field in rule.model_fields_set and _is_own(node, "concurrency", field)

    if mode != "collect" and written("max_events"):
        yield problem("max_events", f"needs `on_conflict: collect`, but {actual}")
    if mode not in _BURST_MODES:
        used = {"debounce": rule.debounce, "restart": rule.restart, "max_wait": written("max_wait")}
        for field in filter(used.get, used):
            yield problem(field, f"needs `on_conflict: coalesce` or `collect`, but {actual}")
    elif written("max_wait") and not (rule.debounce or rule.restart):
        yield problem("max_wait", "bounds `debounce` and `restart`, but this agent has neither")
    elif rule.max_wait and rule.max_wait < rule.debounce:
        times = f"is {rule.max_wait:g}, but must be at least `debounce`, which is {rule.debounce:g}"
        yield problem("max_wait", times)


def _cap_out_of_reach(spec: AgentSpec) -> str | None:
    cap = spec.tenant and spec.tenant.max_concurrent_runs
    if not cap or cap <= spec.max_concurrent_runs:
        return None
    default = "" if "max_concurrent_runs" in spec.model_fields_set else " by default"
    return (
        f"tenant.max_concurrent_runs is {cap}, but {spec.name}'s own max_concurrent_runs, over all "
        f"tenants, is {spec.max_concurrent_runs}{default}; raise that, or lower the tenant's"
    )


def _caps_contradict(spec: AgentSpec, node: YamlNode) -> bool:
    return "max_concurrent_runs" in spec.model_fields_set and _is_own(node, *_CAP)
