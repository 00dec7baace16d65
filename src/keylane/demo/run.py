"""Runs the demo in a temporary folder, and prints what the public topics say of it."""

import json
import shutil
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import as_file, files
from pathlib import Path
from typing import Any, NamedTuple

from confluent_kafka.admin import NewTopic  # type: ignore[attr-defined]
from rich.console import Console
from rich.table import Table
from rich.text import Text

from keylane.errors import KeylaneError
from keylane.local.ports import LOOPBACK, free_port
from keylane.local.services import dev_settings, embedded_services
from keylane.messages.results import ENDED
from keylane.node import Node
from keylane.project.model import Project
from keylane.settings import Settings, settings_from
from keylane.streams import clients
from keylane.worker.supervisor import Supervisor

_COLOURS = {"healthy_complete": "green", "false_success": "bold red", "cancelled": "dim"}
TOPIC = "orders"
EVENTS = [
    {"order": order, "status": status}
    for order, status in [
        ("A-17", "placed"),
        ("B-42", "placed"),
        ("A-17", "paid"),
        ("A-17", "packed"),
        ("B-42", "paid"),
        ("A-17", "shipped"),
        ("B-42", "refunded"),
    ]
]
TIMEOUT = 60


_Json = dict[str, Any]


class _Run(NamedTuple):
    event: dict[str, str]
    result: _Json
    verdict: _Json


def run_demo() -> None:
    console = Console(highlight=False)
    with tempfile.TemporaryDirectory(prefix="keylane-demo-") as folder:
        directory = Path(folder, "project")
        with as_file(files("keylane.demo") / "project") as bundled:
            shutil.copytree(bundled, directory, copy_function=shutil.copyfile)
        (directory / "world").mkdir()
        address = f"{LOOPBACK}:{free_port()}"
        given = settings_from(
            {"KEYLANE_PARTITIONS": "2", "KEYLANE_HTTP_ADDRESS": address}, directory
        )
        worker = Supervisor(directory, given.hash_seed)
        console.print("Starting Kafka and PostgreSQL")
        with embedded_services(directory / ".keylane") as services:
            settings = dev_settings(given, services)
            admin = clients.admin(settings)
            admin.create_topics([NewTopic(TOPIC, 1)])[TOPIC].result()
            with Node(settings, worker=worker) as node:
                project = worker.load()
                node.wait_ready(TIMEOUT)
                console.print(f"Sending {len(EVENTS)} order events to four agents\n")
                _send_events(settings)
                count = len(EVENTS) * len(project.agents)
                _report(console, project, _await_runs(settings, count, node.watch))


def _report(console: Console, project: Project, runs: list[_Run]) -> None:
    rules = {
        name: agent.spec.concurrency.on_conflict
        for name, agent in project.agents.items()
        if agent.spec.concurrency
    }
    by_id = {run.result["run_id"]: run for run in runs}
    table = Table("agent", "on_conflict", "order", "event", "run", "verdict", box=None)
    for event, result, verdict in sorted(runs, key=_sort_key):
        ending = _ending(result)
        context = result["context"]
        if other := by_id.get(context.get("superseded_by") or context.get("collected_into")):
            ending += f" by {other.event['status']}"
        judged = Text(verdict["verdict"], _COLOURS.get(verdict["verdict"], ""))
        agent = result["agent_name"]
        table.add_row(agent, rules[agent], event["order"], event["status"], ending, judged)
    console.print(table)
    endings = Counter(_ending(run.result) for run in runs)
    console.print("\n" + ", ".join(f"{n} {ending}" for ending, n in endings.most_common()) + ".")
    for _, result, _ in sorted(runs, key=_sort_key):
        if rules[result["agent_name"]] == "collect" and result["status"] == "completed":
            answer = f'One answer to a burst: {result["agent_name"]} wrote "{result["output"]}"'
            console.print(answer, markup=False)
    for event, result, verdict in runs:
        if verdict["verdict"] == "false_success":
            console.print(
                f'False success: {result["agent_name"]} answered "{result["output"]}" for '
                f"{event['order']} {event['status']}.\nThe verdict's reason: {verdict['reason']}.",
                markup=False,
            )
    console.print("\nNext: keylane init my-project")


def _sort_key(run: _Run) -> tuple[str, str, int]:
    return run.result["agent_name"], run.event["order"], run.result["source"]["offset"]


def _ending(result: _Json) -> str:
    if result["context"].get("dropped_by_concurrency_rule"):
        return "dropped"
    if result["context"].get("superseded_by_concurrency_rule"):
        return "replaced"
    if result["context"].get("collected_into"):
        return "collected"
    return "ran" if result["status"] == "completed" else str(result["status"])


def _send_events(settings: Settings) -> None:
    producer = clients.producer(settings, linger_ms=500)  # one batch, as a burst is
    for event in EVENTS:
        producer.produce(TOPIC, json.dumps(event).encode())
    if producer.flush(TIMEOUT):
        raise KeylaneError("Kafka did not take the demo's events.")


def _await_runs(settings: Settings, count: int, watch: Callable[[float], None]) -> list[_Run]:
    """`watch` waits that long, and raises if the node has failed."""
    stop = threading.Event()

    def records(topic: str) -> Iterator[_Json]:
        for message in clients.follow(settings, settings.topic(topic), stop):
            yield json.loads(message.value() or b"")

    def by_run(found: Iterator[_Json]) -> dict[str, _Json]:
        latest = {}
        for record in found:
            latest[record["run_id"]] = record
            if len(latest) == count:
                break
        return latest

    final = (each for each in records("verdicts") if each["evidence"]["status"] in ENDED)
    deadline = time.monotonic() + TIMEOUT
    with ThreadPoolExecutor() as pool:
        results, verdicts = pool.submit(by_run, records("results")), pool.submit(by_run, final)
        try:
            while not (results.done() and verdicts.done()):
                if time.monotonic() > deadline:
                    raise KeylaneError(f"The demo's runs did not end within {TIMEOUT} s.")
                watch(0.05)
        finally:
            stop.set()
    return [
        _Run(EVENTS[result["source"]["offset"]], result, verdicts.result()[run_id])
        for run_id, result in results.result().items()
    ]
