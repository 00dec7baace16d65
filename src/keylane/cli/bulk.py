"""`keylane runs`: the commands that take either ids or a filter."""

import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keylane.cli import run_filters as only
from keylane.cli.one_run import act_on_named, emit_changes
from keylane.cli.operator import database, user
from keylane.cli.output import JsonOption, emit_rows, warn
from keylane.cli.previews import DryRun, emit_preview, preview_named
from keylane.errors import UsageError
from keylane.messages.run_change import BulkChange

if TYPE_CHECKING:
    from keylane.operations.finding.filters import RunFilter

app = typer.Typer()

SomeRunIds = Annotated[list[str] | None, typer.Argument(metavar="[ID]...")]
EveryOption = Annotated[
    str | None, typer.Option("--agent", help="Every quarantined run of this agent.")
]
OfTenant = Annotated[str | None, typer.Option(help="With --agent: only this tenant's.")]
Yes = Annotated[bool, typer.Option("--yes", help="At a terminal, do not ask after the count.")]
_CHOICES = "migrate", "replan", "abort"


@app.command()
def cancel(
    context: typer.Context,
    run_ids: SomeRunIds = None,
    agent: only.Agent = None,
    status: only.OfStatus = None,
    key: only.Key = None,
    tenant: only.Tenant = None,
    parent: only.Parent = None,
    error: only.Error = None,
    cause: only.Cause = None,
    deployment: only.Deployment = None,
    since: only.Since = None,
    until: only.Until = None,
    unresolved: only.Unresolved = False,
    force: Annotated[
        bool, typer.Option("--force", help="Skip a workflow's `except` and `finally` blocks.")
    ] = False,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: JsonOption = False,
) -> None:
    """Cancel runs. Each ends once its calls have stopped and its workflow's handlers have run."""
    _act(context, "force_cancel" if force else "cancel", ask=not yes)


@app.command()
def retry(
    context: typer.Context,
    run_ids: SomeRunIds = None,
    agent: only.Agent = None,
    status: only.OfStatus = None,
    key: only.Key = None,
    tenant: only.Tenant = None,
    parent: only.Parent = None,
    error: only.Error = None,
    cause: only.Cause = None,
    deployment: only.Deployment = None,
    since: Annotated[str | None, only.option(f"Failed since {only.TIME}")] = None,
    until: only.Until = None,
    unresolved: only.Unresolved = False,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: JsonOption = False,
) -> None:
    """Retry failed runs, each as a linked run that repeats no verified effect."""
    _act(context, "retry", ask=not yes and set(only.given_filters(context)) != {"agent", "since"})


@app.command()
def acknowledge(
    context: typer.Context,
    run_ids: SomeRunIds = None,
    agent: only.Agent = None,
    status: only.OfStatus = None,
    key: only.Key = None,
    tenant: only.Tenant = None,
    parent: only.Parent = None,
    error: only.Error = None,
    cause: only.Cause = None,
    deployment: only.Deployment = None,
    since: only.Since = None,
    until: only.Until = None,
    unresolved: only.Unresolved = False,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: JsonOption = False,
) -> None:
    """Say that a person has seen failed runs, or runs whose verdict needs one."""
    _act(context, "acknowledge", ask=not yes)


@app.command()
def migrate(
    context: typer.Context,
    run_ids: SomeRunIds = None,
    function: Annotated[
        str | None, typer.Option("--with", help="A function in migrations/, such as archive.v2.")
    ] = None,
    agent: Annotated[
        str | None,
        typer.Option(help="This agent's quarantined runs, and those that wait on other code."),
    ] = None,
    tenant: OfTenant = None,
    dry_run: DryRun = False,
    as_json: JsonOption = False,
) -> None:
    """Let quarantined or waiting runs carry on under the new definition."""
    _act(context, "migrate")


@app.command()
def replan(
    context: typer.Context,
    run_ids: SomeRunIds = None,
    agent: EveryOption = None,
    tenant: OfTenant = None,
    dry_run: DryRun = False,
    as_json: JsonOption = False,
) -> None:
    """Start quarantined runs over from their input. They keep their ledger."""
    _act(context, "replan")


@app.command()
def abort(
    context: typer.Context,
    run_ids: SomeRunIds = None,
    agent: EveryOption = None,
    tenant: OfTenant = None,
    dry_run: DryRun = False,
    as_json: JsonOption = False,
) -> None:
    """End quarantined runs as cancelled, with no handler run."""
    _act(context, "abort")


def _act(context: typer.Context, action: Any, ask: bool = False) -> None:
    from keylane.operations.decisions import choice_detail
    from keylane.operations.finding.filters import typed_filter

    given, filters = context.params, only.given_filters(context)
    run_ids, as_json, function = (
        list(given["run_ids"] or ()),
        given["as_json"],
        given.get("function"),
    )
    if bool(run_ids) == bool(filters) or (action in _CHOICES and set(filters) == {"tenant"}):
        how = "--agent" if action in _CHOICES else "a filter such as --agent"
        raise UsageError(f"Either name the runs, or give {how}.")
    choice_detail(user(), function)  # refuses a malformed one, in a dry run too
    since = filters.pop("since", None) if action == "retry" else None
    wanted = typed_filter(filters, to_act=True)
    if since is not None:
        wanted = wanted._replace(failed_since=typed_filter({"since": since}, to_act=True).since)
    elif action in _CHOICES:
        wanted = wanted._replace(status=None if action == "migrate" else "quarantined")
    if given["dry_run"] and run_ids:
        preview_named(action, run_ids, as_json)
    elif given["dry_run"]:
        emit_preview(action, wanted, as_json)
    elif not run_ids:
        _act_on_filter(action, wanted, function, ask, as_json)
    elif action == "acknowledge":
        _acknowledge_named(run_ids, as_json)
    else:
        act_on_named(action, run_ids, as_json, function)


def _acknowledge_named(run_ids: list[str], as_json: bool) -> None:
    from keylane.operations.clearing.acknowledging import acknowledge_runs
    from keylane.operations.runs import resolve_ids

    with database() as db:
        real = resolve_ids(db, run_ids)
        done = acknowledge_runs(db, [real.get(each, each) for each in run_ids], user())
    _emit(done, "acknowledge", as_json)
    if done.refused:
        raise typer.Exit(1)


def _act_on_filter(
    action: Any, wanted: "RunFilter", function: str | None, ask: bool, as_json: bool
) -> None:
    from keylane.operations.bulk import applying, previews

    with database() as db:
        state = counted = previews.preview(db, wanted, action)
        print(counted.message, file=sys.stderr)
        if counted.more and ask and sys.stdin.isatty():
            typer.confirm("Go on?", abort=True, err=True)
        while state.more:
            state = step = applying.apply_step(db, counted.id, user(), function)
            done = BulkChange(step.items, step.refusals, step.more)
            with suppress(typer.Exit):  # neither a refusal nor a closed pipe stops the rest
                (emit_changes if action in _CHOICES else _emit)(done, action, as_json)
        previews.forget(db, counted.id)
    if counted.more and action not in _CHOICES:
        print(state.message, file=sys.stderr)
    if state.refused:
        raise typer.Exit(1)


def _emit(done: BulkChange, action: str, as_json: bool) -> None:
    """Without waiting for what becomes of the runs."""
    for each in done.refused:
        warn(each.error)
    if done.items:
        linked = ["retry_of"] if action == "retry" else []
        emit_rows(done.items, ["run_id", "agent_name", "status", *linked], as_json)
