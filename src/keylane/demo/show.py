"""Runs the demo in a temporary folder, and prints what happened."""

import shutil
import tempfile
from collections import Counter
from importlib.resources import as_file, files
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from keylane.demo import burst
from keylane.local.dev import dev_settings
from keylane.local.ports import LOOPBACK, free_port
from keylane.local.services import embedded_services
from keylane.node import Node
from keylane.project.loader import load_project
from keylane.project.model import Project
from keylane.settings import settings_from

_COLOURS = {"healthy_complete": "green", "false_success": "bold red", "cancelled": "dim"}


def run_demo() -> None:
    console = Console(highlight=False)
    with tempfile.TemporaryDirectory(prefix="keylane-demo-") as folder:
        directory = Path(folder, "project")
        with as_file(files("keylane.demo") / "project") as bundled:
            shutil.copytree(bundled, directory, copy_function=shutil.copyfile)
        (directory / "world").mkdir()
        project = load_project(directory)
        address = f"{LOOPBACK}:{free_port()}"
        given = settings_from(
            {"KEYLANE_PARTITIONS": "2", "KEYLANE_HTTP_ADDRESS": address}, directory
        )
        console.print("Starting Kafka and PostgreSQL")
        with embedded_services(directory / ".keylane") as services:
            settings = dev_settings(given, services)
            burst.create_topic(settings)
            with Node(settings, project=project) as node:
                node.wait_ready(burst.TIMEOUT)
                console.print(f"Sending {len(burst.EVENTS)} order events to three agents\n")
                burst.send(settings)
                runs = len(burst.EVENTS) * len(project.agents)
                _report(console, project, burst.outcomes(settings, runs, node.watch))


def _report(console: Console, project: Project, outcomes: list[burst.Outcome]) -> None:
    rules = {
        name: agent.spec.concurrency.on_conflict
        for name, agent in project.agents.items()
        if agent.spec.concurrency
    }
    by_id = {outcome.result["run_id"]: outcome for outcome in outcomes}
    table = Table("agent", "on_conflict", "order", "event", "run", "verdict", box=None)
    for event, result, verdict in sorted(outcomes, key=_place):
        fate = _fate(result)
        if newer := by_id.get(result["context"].get("superseded_by")):
            fate += f" by {newer.event['status']}"
        judged = Text(verdict["verdict"], _COLOURS.get(verdict["verdict"], ""))
        agent = result["agent_name"]
        table.add_row(agent, rules[agent], event["order"], event["status"], fate, judged)
    console.print(table)
    fates = Counter(_fate(outcome.result) for outcome in outcomes)
    console.print("\n" + ", ".join(f"{count} {fate}" for fate, count in fates.most_common()) + ".")
    for event, result, verdict in outcomes:
        if verdict["verdict"] == "false_success":
            console.print(
                f'False success: {result["agent_name"]} answered "{result["output"]}" for '
                f"{event['order']} {event['status']}.\nThe verdict's reason: {verdict['reason']}.",
                markup=False,
            )
    console.print("\nNext: keylane init my-project")


def _place(outcome: burst.Outcome) -> tuple[str, str, int]:
    return outcome.result["agent_name"], outcome.event["order"], outcome.result["source"]["offset"]


def _fate(result: burst.Record) -> str:
    if result["context"].get("dropped_by_concurrency_rule"):
        return "dropped"
    if result["context"].get("superseded_by_concurrency_rule"):
        return "replaced"
    return "ran" if result["status"] == "completed" else str(result["status"])
