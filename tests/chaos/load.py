"""The project that the nodes run, and the steady load on it."""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

from chaos.agents import AGENTS, FLOW, NEW_NAMES, POISONS
from chaos.together import project as together
from confluent_kafka import Producer

CODE = Path(__file__).with_name("project")
FATES = {None: 197, "fail": 1, "undelivered": 2}
CALL_MILLISECONDS = {1: 700, 10: 280, 50: 18, 400: 2}
POISON_MILLISECONDS = 600  # of a poison's own call, which its key's next run must wait for
DOSES = 2  # of each poison
# In a brief run the fatal ones come before there is a backlog, all of whose runs would have to be
# tried apart. `hangs` comes after the losses, so that it is no suspect, and meets a worker.
BRIEF_PLACES = {"segfaults": 0.02, "backtracks": 0.06, "hangs": 0.9}


def write_project(system, directory, topics, version, *, renamed=False):
    """Versions differ in a tool's file only, so runs may resume on either."""
    shutil.copytree(CODE, directory, dirs_exist_ok=True)
    with (directory / "tools/destination.py").open("a") as file:
        file.write(f"\nVERSION = {version}\n")
    names = {name: NEW_NAMES[name] if renamed else name for name in AGENTS}
    files = together.connectors(topics, names)
    for original, agent in AGENTS.items():
        name = names[original]
        spec = {
            "name": name,
            "description": "Calls the destination.",
            "max_concurrent_runs": agent.slots,
            "concurrency": {"key": "key", "on_conflict": agent.rule},
            "retry_options": {"attempts": 10, "initial_delay": 0.1, "max_delay": 1},
        }
        if original in POISONS:
            spec |= _poisonous(original)
        elif original in FLOW:
            spec |= _controlled(agent, spec["concurrency"])
        elif agent.together:
            spec |= together.fields_of(original)
        elif len(agent.steps) == 1:
            spec |= {"type": "tool", "tool_name": f"destination.{agent.steps[0]}"}
        else:
            spec |= {"type": "workflow", "workflow": "orders.fulfil"}
        if renamed:
            spec["renamed_from"] = original
        if agent.checked:
            spec["health"] = {"deliverable": "orders.delivered"}
        files[f"agents/{name}.yaml"] = spec
        if original in topics:
            files[f"connectors/{original}.yaml"] = together.inbound(topics[original], name)
    system.write({path: json.dumps(value) for path, value in files.items()}, directory)


def _poisonous(name):
    """With no backoff its attempts stay on one worker."""
    spec = {"retry_options": {"attempts": POISONS[name].attempts, "initial_delay": 0}}
    if name == "spins":
        return spec | {"type": "workflow", "workflow": "spinning.spins"}
    if name == "isolated":
        spec["isolation"] = "process"
    return spec | {"type": "tool", "tool_name": f"poison.{name}"}


def _controlled(agent, concurrency):
    def given(**fields):
        return {name: value for name, value in fields.items() if value}

    if agent.workflow:
        kind = {"type": "workflow", "workflow": agent.workflow}
    elif agent.model:
        kind = {"system_prompt": "{run_id}", "tools": ["payments.refund"]}
        kind["approval"] = {"on_rejection": "continue"}
    else:
        kind = {"type": "tool", "tool_name": f"destination.{agent.steps[0]}"}
    limits = given(
        max_concurrent_runs=agent.tenant_slots,
        rate_limit=agent.tenant_rate and str(agent.tenant_rate),
    )
    return kind | given(
        concurrency=agent.burst and concurrency | given(**agent.burst._asdict()),
        rate_limit=agent.rate and str(agent.rate),
        tenant=agent.tenants and {"key": "tenant"} | limits,
        priority=agent.ranked and "priority",
        model=agent.model,
        fallback_model=agent.fallback,
    )


def plan_events(seed, count, *, brief=False):
    """(agent, event) pairs: `count` ordinary ones, and among them the poisons, once if brief."""
    events, chance = list(_ordinary_events(seed, count)), random.Random(f"poisons {seed}")
    for name, poison in POISONS.items():
        for dose in range(1 if brief else DOSES):
            event = {"key": f"p{dose}", "n": 0, "ms": POISON_MILLISECONDS, "fate": "poison"}
            successors = [(name, event | {"n": 1, "ms": 1, "fate": None})] if poison.step else []
            place = chance.uniform(0.05, 0.75)
            at = int(count * (BRIEF_PLACES.get(name, place) if brief else place))
            events[at:at] = [(name, event), *successors]
    return events


def _ordinary_events(seed, count):
    """An event's `n` is its place among those of its key."""
    chance, sent = random.Random(f"events {seed}"), Counter()

    def draw(weights):
        return chance.choices(list(weights), list(weights.values()), k=count)

    shares = {name: agent.share for name, agent in AGENTS.items() if agent.share}
    for name, fate, ms in zip(draw(shares), draw(FATES), draw(CALL_MILLISECONDS), strict=True):
        key = f"k{chance.randrange(AGENTS[name].keys)}"
        yield name, {"key": key, "n": sent[name, key], "ms": ms, "fate": fate}
        sent[name, key] += 1


def send(bootstrap, topics, events, rate, pace):
    """Return when Kafka has them all. Every fiftieth is sent twice, under one event id."""
    failures = []
    producer = Producer(
        {
            "bootstrap.servers": bootstrap,
            "enable.idempotence": True,
            "linger.ms": 20,
            "delivery.report.only.error": True,
            "on_delivery": lambda error, _: failures.append(error),
            "queue.buffering.max.messages": 0,
            "log_level": 0,
        }
    )
    for number, (name, event) in enumerate(events):
        record = topics[name], json.dumps(event), event["key"]
        if number % 50:
            producer.produce(*record)
            continue
        pace.sleep_until(number / rate)
        for _ in range(2):
            producer.produce(*record, headers={"keylane-event-id": str(number)})
    assert producer.flush(120) == 0
    assert not failures, failures[0]
