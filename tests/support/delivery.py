"""A small project with an agent for each rule, its API, and topics that refuse records."""

import json
import urllib.error
import urllib.request
from contextlib import contextmanager

from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from support.waiting import wait_until

SIZE = "max.message.bytes"
WORKFLOW = """
    import asyncio

    async def pause():
        await asyncio.sleep(0.02)  # so that the run's end misses the outbox round of its start

    async def work(run, payload: dict):
        await run.call(pause)
        if payload.get("sleep"):
            await run.signal("go")
        return "x" * payload.get("size", 1)
"""
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def project(*rules):
    """Each agent is named after its rule."""
    common = {"description": "Works.", "type": "workflow", "workflow": "jobs.work"}
    return {"workflows/jobs.py": WORKFLOW} | {
        f"agents/{rule}.yaml": json.dumps(
            common | {"name": rule, "concurrency": {"key": "k", "on_conflict": rule}}
        )
        for rule in rules
    }


def call(system, method, path, body=None, headers=None):
    """The status and JSON with which the first node's API answers."""
    request = urllib.request.Request(
        f"{system.nodes[0].url}/api/v1{path}",
        None if body is None else json.dumps(body).encode(),
        {"Authorization": f"Bearer {system.token}", **(headers or {})},
        method=method,
    )
    try:
        with _direct.open(request, timeout=90) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def configure(system, topic, name, value):
    """Change a topic's setting, and return the former value."""
    resource = ConfigResource("topic", topic)

    def current():
        return system.admin.describe_configs([resource])[resource].result()[name].value

    former = current()
    entry = ConfigEntry(name, str(value), incremental_operation=AlterConfigOpType.SET)
    change = ConfigResource("topic", topic, incremental_configs=[entry])
    system.admin.incremental_alter_configs([change])[change].result()
    wait_until(lambda: current() == str(value))
    return former


@contextmanager
def refusing(system, name):
    """One of Keylane's topics takes no record meanwhile."""
    topic = system.settings.topic(name)
    former = configure(system, topic, SIZE, 1)
    try:
        yield
    finally:
        configure(system, topic, SIZE, former)
