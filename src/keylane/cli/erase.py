"""`keylane erase`."""

from typing import TYPE_CHECKING, Annotated

import typer

from keylane.cli.operator import PAGE, confirm, database, paged, settings, user
from keylane.cli.output import JsonOption, despite_closed_pipe, emit_line, emit_one, emit_rows, warn
from keylane.errors import Conflict, UsageError

if TYPE_CHECKING:
    from keylane.messages.erasure import Erased, TopicWait

PATIENCE_SECONDS = 20
_CHOOSE = "Choose with --agent, or give --all-agents."


def erase(
    key: Annotated[
        str | None,
        typer.Option(metavar="VALUE", help="The person: an agent's `subject`, or else its key."),
    ] = None,
    agent: Annotated[
        list[str] | None, typer.Option(help="Only in this agent. It may be repeated.")
    ] = None,
    all_agents: Annotated[
        bool, typer.Option("--all-agents", help="In every agent that has the key.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the preview.")] = False,
    history: Annotated[
        bool, typer.Option("--history", help="List the erasures that were made.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Erase a person's runs, sessions, state, logs, artifacts and dead letters, after a preview."""
    from keylane.operations.erasure import erasing

    if history and not (key is not None or agent or all_agents or yes or dry_run):
        return _list_history(as_json)
    if history or key is None:
        raise UsageError("Give either --key VALUE, or --history alone.")
    if agent and all_agents:
        raise UsageError("Give either --agent or --all-agents.")
    with database() as db:
        preview = erasing.preview(settings(), db, key, agent or ())
    names = [each.agent_name for each in preview.agents]
    with despite_closed_pipe():
        if names and not as_json:
            emit_rows(preview.agents, preview.agents[0].__struct_fields__, as_json)
        elif as_json and (dry_run or (names and not yes)):
            emit_one(preview, as_json)
    try:
        erasing.require_one_key([each.agent_name for each in preview.agents if each.ambiguous])
    except Conflict as refusal:
        if not dry_run:
            raise UsageError(str(refusal)) from None
        warn(str(refusal))
    if dry_run:
        if not as_json:
            if preview.unread or not names:
                emit_line(preview.unread or "Nothing is stored for that key.")
            _show_topics(preview.topics)
        if len(names) > 1 and not (agent or all_agents):
            warn(f"That key is found in several agents. {_CHOOSE}")
        return None
    if not (agent or all_agents):
        try:
            erasing.require_one_agent(names, _CHOOSE)
        except Conflict as refusal:
            raise UsageError(str(refusal)) from None
    if not names:
        report = erasing.nothing_found(preview.topics, user(), preview.unread)
    else:
        confirm(yes, "Erase all this, for good?", "Nothing was erased")
        with database() as db:
            report = erasing.erase(
                settings(), db, key, user(), agents=names, patience=PATIENCE_SECONDS
            )
    with despite_closed_pipe():
        _show_report(report, as_json)
    raise typer.Exit(0 if report.ok else 1)


def _show_report(report: "Erased", as_json: bool) -> None:
    if as_json:
        return emit_one(report, as_json)
    emit_line(report.message)
    _show_topics(report.topics)
    for line in ("", *report.notes):
        emit_line(line)
    return None


def _show_topics(topics: list["TopicWait"]) -> None:
    emit_line("")
    emit_line("These topics may keep the text until their records go:")
    emit_rows(topics, ["topic", "holds", "until", "note"], as_json=False)


def _list_history(as_json: bool) -> None:
    from keylane.messages.erasure import Erasure
    from keylane.operations.erasure.erasing import list_erasures

    columns = [name for name in Erasure.__struct_fields__ if name != "topics"]
    with database() as db:
        rows = paged(
            lambda last: list_erasures(db, int(last) if last else None, PAGE), "erasure_id"
        )
        emit_rows(rows, columns, as_json, empty="No erasures.")
