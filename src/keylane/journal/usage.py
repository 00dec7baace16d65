"""What a run's requests have used, added up."""

from decimal import Decimal

from msgspec import UNSET, Struct, UnsetType

from keylane.messages.results import ModelUsage, RunUsage, TokenUsage

UNKNOWN_MODEL = "unknown"  # 0.1.0 did not store it
_PLACES = 12  # of a dollar, so that 0.1 and 0.2 make 0.3


def dollars(amount: float) -> str:
    """With its cents, and every further digit that it has."""
    whole, _, part = f"{Decimal(repr(amount)):,f}".partition(".")
    return f"${whole}.{part:0<2}"


def add_costs(first: float | None, second: float | None) -> float | None:
    """A part that is not known makes the whole unknown."""
    return None if first is None or second is None else round(first + second, _PLACES)


def with_request(run: RunUsage, request: TokenUsage) -> RunUsage:
    name = request.model or UNKNOWN_MODEL
    before = run.by_model.get(name) or ModelUsage(0, 0, 0, 0, 0.0, 0)
    model = ModelUsage(*_sums(before, request), before.requests + 1)
    return RunUsage(*_sums(run, request), run.by_model | {name: model})


def listed_usage(run: RunUsage) -> tuple[int, int, float, int] | UnsetType:
    """For `End.used`."""
    if not (models := run.by_model.values()):
        return UNSET
    unpriced = sum(each.requests for each in models if each.cost is None)
    return run.input_tokens, run.output_tokens, sum(each.cost or 0.0 for each in models), unpriced


def _sums(to: RunUsage | ModelUsage, more: TokenUsage) -> tuple[int, int, int, int, float | None]:
    return (
        to.input_tokens + more.input_tokens,
        to.output_tokens + more.output_tokens,
        to.total_tokens + more.total_tokens,
        to.cached_tokens + more.cached_tokens,
        add_costs(to.cost, more.cost),
    )


class Spending(Struct, frozen=True):
    """The dollars that count toward a `max_cost`: the run's, and those of each of its members."""

    run: float | None = 0.0
    members: dict[str, float | None] = {}

    def of(self, member: str | None) -> float | None:
        return self.run if member is None else self.members.get(member, 0.0)

    def with_request(self, request: TokenUsage) -> "Spending":
        if not request.model:  # it was made before there were limits
            return self
        members = {name: add_costs(self.of(name), request.cost) for name in request.members}
        return Spending(add_costs(self.run, request.cost), self.members | members)
