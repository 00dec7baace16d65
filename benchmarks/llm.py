"""What LLM agents cost: a worker's memory while runs wait on a model, and the time to save a turn.

PYTHONPATH=tests python -m benchmarks.llm
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from collections import Counter

import psutil
from support.chats import Chats, Held
from support.provider import says
from support.services import provide_services
from support.waiting import wait_until

from keylane import clock
from keylane.journal.changes import as_text
from keylane.journal.sessions import Addition, Opening
from keylane.messages.conversations import Message, Turn
from keylane.store.pool import Pool
from keylane.store.sessions import PostgresSessions

MEGABYTE = 1_000_000
SHORT, SAMPLES = 10, 100
TURN = as_text(Turn(1, "run", [Message("user", "q" * 500), Message("assistant", "a" * 500)]))


def hold_runs(chats, runs):
    """Every run has a session, and its request open at the provider, at the same time."""
    chats.llm(
        "slow",
        system_prompt="Answer the customer. " * 50,
        session={"key": "input.chat"},
        max_concurrent_runs=runs,
        retry_options={"attempts": 1, "attempt_timeout": 900},
    )
    model = chats.script("slow", held := Held(says("At last."), longest=900))
    chats.start("router", "scheduler")
    settings = {"KEYLANE_WORKER_CAPACITY": runs, "KEYLANE_LEASE_SECONDS": None}
    worker = psutil.Process(chats.start("worker", env=settings).worker_pid)
    idle, cpu = worker.memory_info().rss, sum(worker.cpu_times()[:2])
    events = (json.dumps({"chat": number, "text": "hello " * 100}) for number in range(runs))
    sent = chats.cli("send", "slow", "--file", "-", input="\n".join(events))
    assert sent.returncode == 0, sent.stderr
    wait_until(lambda: len(model.requests) >= runs, what="every request", timeout=900)
    holding = worker.memory_info().rss
    held.release()
    statuses = Counter(result["status"] for result in chats.results(runs, timeout=900))
    assert (statuses, len(model.requests)) == ({"completed": runs}, runs), statuses
    return {
        "waiting_runs": runs,
        "worker_idle_mb": round(idle / MEGABYTE),
        "worker_holding_mb": round(holding / MEGABYTE),
        "worker_cpu_ms_per_run": round((sum(worker.cpu_times()[:2]) - cpu) * 1000 / runs, 1),
    }


async def add_turn(store, name):
    """Open a session and save to it, as a run does. Gives its head and the save's milliseconds."""
    times = {"now": clock.now(), "expires_at": None}
    whose = {"author": "a", "run_id": "run"}
    opening = Opening(session_id=name, agent="a", scope=None, key=None, **whose, **times)
    head, _ = await store.open(opening)
    nothing_else = {"summary": None, "summarised": 0, "prompt_tokens": 0}
    addition = Addition(
        writer=str(head.runs), body=TURN, replaced=[], **whose, **nothing_else, **times
    )
    began = time.perf_counter()
    assert await store.save(head, addition) == "saved"
    return head, (time.perf_counter() - began) * 1000


async def save_turns(settings, runs):
    """The short and the long sessions take turns, so that both meet the same load."""
    pool = Pool(settings)
    store = PostgresSessions(pool)
    for name in ["long"] * runs + [f"short-{number}" for number in range(SAMPLES)] * SHORT:
        await add_turn(store, name)
    short, long = [], []
    for number in range(SAMPLES):
        short.append((await add_turn(store, f"short-{number}"))[1])
        head, took = await add_turn(store, "long")
        long.append(took)
    reads = []
    for _ in range(9):
        began = time.perf_counter()
        assert len(await store.history(head)) == head.runs
        reads.append((time.perf_counter() - began) * 1000)
    await pool.close()
    return {
        f"save_ms_after_{SHORT}_runs": round(statistics.median(short), 2),
        f"save_ms_after_{runs}_runs": round(statistics.median(long), 2),
        f"read_ms_after_{runs}_runs": round(statistics.median(reads), 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--waiting-runs", type=int, default=1000)
    parser.add_argument("--session-runs", type=int, default=10_000)
    options = parser.parse_args()
    with (
        provide_services() as services,
        tempfile.TemporaryDirectory() as folder,
        Chats(services, folder) as chats,
    ):
        figures = hold_runs(chats, options.waiting_runs)
        figures |= asyncio.run(save_turns(chats.settings, options.session_runs))
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
