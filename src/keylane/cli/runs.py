"""`keylane runs`, and its lists."""

import sys
from itertools import islice
from typing import Annotated

import typer

from keylane.cli import bulk, one_run
from keylane.cli import run_filters as only
from keylane.cli.operator import PAGE, AgentOption, database, paged
from keylane.cli.output import JsonOption, emit_rows
from keylane.messages.api import MAX_TOTAL
from keylane.messages.runs import TenantCost

app = typer.Typer(help="See runs, and act on them.", no_args_is_help=True)

TABLE_LIMIT = 100
Limit = Annotated[
    int | None, typer.Option(min=1, help=f"By default {TABLE_LIMIT}, or all with --json.")
]


@app.command("list")
def list_(
    context: typer.Context,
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
    limit: Limit = None,
    as_json: JsonOption = False,
) -> None:
    """List runs, newest first."""
    from keylane.operations.finding.filters import typed_filter
    from keylane.operations.finding.matching import Matching

    filters = only.given_filters(context)
    wanted, most = typed_filter(filters), limit or (None if as_json else TABLE_LIMIT)
    with database() as db:
        matching = Matching(db, wanted)
        runs = paged(lambda last: matching.newest(min(most or PAGE, PAGE), last), "run_id")
        columns = ["run_id", "agent_name", "status", "key", "tenant"]
        columns += ["created_at", "resolved_by", "error"]
        empty = "No run matches." if filters else "No runs."
        emit_rows(islice(runs, most), columns, as_json, empty=empty, optional=["tenant"])
        if most and not as_json and (total := matching.count()) > most:
            of = f"{total:,}" if total <= MAX_TOTAL else f"over {MAX_TOTAL:,}"
            print(f"These are the newest {most} of {of}. --limit shows more.", file=sys.stderr)


@app.command()
def failures(
    agent: AgentOption = None,
    tenant: only.Tenant = None,
    limit: Limit = None,
    as_json: JsonOption = False,
) -> None:
    """List unresolved failures by agent and cause, the largest group first."""
    from keylane.operations.finding.counts import list_failures

    with database() as db:
        most = limit or (None if as_json else TABLE_LIMIT)
        found = list_failures(db, agent=agent, tenant=tenant, limit=most)
    columns = ["agent_name", "runs", "retried", "failed_at", "cause"]
    emit_rows(found.groups, columns, as_json, empty="No failure is unresolved.")
    if not as_json and found.total > (shown := len(found.groups)):
        print(
            f"These are the largest {shown} of {found.total:,}. --limit shows more.",
            file=sys.stderr,
        )


@app.command()
def costs(
    context: typer.Context,
    agent: only.Agent = None,
    tenant: only.Tenant = None,
    since: Annotated[str | None, only.option(f"Ended since {only.TIME}")] = None,
    until: Annotated[str | None, only.option("Ended before a time or an age.")] = None,
    limit: Limit = None,
    as_json: JsonOption = False,
) -> None:
    """Add up the tokens and the cost of ended runs by tenant, the dearest first."""
    from keylane.operations.finding.counts import list_costs
    from keylane.operations.finding.filters import typed_filter

    wanted = typed_filter(only.given_filters(context))
    with database() as db:
        found, total = list_costs(db, wanted, limit=limit or (None if as_json else TABLE_LIMIT))
    emit_rows(found, TenantCost.__struct_fields__, as_json, empty="No such run has asked a model.")
    if not as_json and total > len(found):
        print(
            f"These are the dearest {len(found)} of {total:,}. --limit shows more.", file=sys.stderr
        )


app.add_typer(one_run.app)
app.add_typer(bulk.app)
