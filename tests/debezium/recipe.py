"""Projects that follow the manual's recipe for Debezium."""

import re
from collections import defaultdict
from datetime import datetime
from pathlib import Path

import yaml

PAGE = Path(__file__).parents[2] / "docs/debezium.md"
ECHO = {
    "tools/echo.py": """
        from keylane import tool

        @tool(read_only=True)
        def echo(payload: dict):
            return payload
    """
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def recipe():
    return yaml.safe_load(blocks(PAGE, "yaml")[0])


def follower(name, topic, key=None, **fields):
    """An agent that returns its events, and its connector. `fields` go over the recipe's."""
    agent = yaml.safe_load(blocks(PAGE, "yaml")[1]) | {"name": name, "tool_name": "echo.echo"}
    if key:
        agent["concurrency"]["key"] = key
    connector = recipe() | {"agents": [name], **fields}
    connector["config"]["topic"] = topic
    given = {field: value for field, value in connector.items() if value is not None}
    return {f"agents/{name}.yaml": yaml.dump(agent), f"connectors/{name}.yaml": yaml.dump(given)}


def results_of(system, agent):
    """In the order in which the runs started."""
    own = [each for each in system.results() if each["agent_name"] == agent]
    return sorted(
        own, key=lambda it: (datetime.fromisoformat(it["started_at"]), it["source"]["offset"])
    )


def changes_by_key(pairs):
    lanes = defaultdict(list)
    for key, change in pairs:
        lanes[key].append(change)
    return dict(lanes)
