"""`keylane dead-letters`."""

from typing import Annotated

import typer

from keylane.cli.operator import settings
from keylane.cli.output import JsonOption, emit_rows
from keylane.errors import UsageError

app = typer.Typer(help="Events, receipts and results that were set aside.", no_args_is_help=True)

AgentOption = Annotated[str | None, typer.Option(help="Only the letters that concern this agent.")]


@app.command("list")
def list_(
    agent: AgentOption = None,
    everything: Annotated[bool, typer.Option("--all", help="Replayed letters too.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List the open dead letters, with their origin and reason."""
    from keylane.operations.dead_letters import list_letters

    letters = list_letters(settings(), include_replayed=everything)
    columns = ["letter_id", "at", "agents", "topic", "partition", "offset", "reason"]
    emit_rows(
        (letter for letter in letters if agent in (None, *letter.agents)),
        [*columns, "replayed"] if everything else columns,
        as_json,
        empty="No dead letters.",
    )


@app.command()
def replay(
    letter_ids: Annotated[
        list[str] | None, typer.Argument(metavar="[LETTER_ID]...", help="From `list`.")
    ] = None,
    agent: AgentOption = None,
    everything: Annotated[bool, typer.Option("--all", help="Every open letter.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Send dead letters again, each once. An event that is still unusable becomes a new letter."""
    from keylane.operations.letter_replay import replay_letters

    if bool(letter_ids) == bool(everything or agent):
        raise UsageError("Either name the letters to replay, or give --all or --agent.")
    replays = replay_letters(settings(), letter_ids or None, agent=agent)
    emit_rows(replays, ("letter_id", "run_ids", "error"), as_json, empty="No dead letters.")
    if any(each.error for each in replays):
        raise typer.Exit(1)
