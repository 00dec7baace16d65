"""A project of tools and workflows that misbehave, and the innocent writes beside them."""

from contextlib import contextmanager
from textwrap import dedent

import psutil

TOOLS = """
import asyncio, ctypes, logging, multiprocessing, os, re, subprocess, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from keylane import progress, tool
from tools.script import log


def is_open(payload):
    return Path(os.environ["WORLD"], payload["id"] + ".open").exists()


def block(payload):
    while not is_open(payload):
        time.sleep(0.02)
    log("end", payload)


async def gated(payload):
    log("start", payload)
    while not is_open(payload):
        await asyncio.sleep(0.02)
    log("end", payload)


async def exits(payload):
    async def leave():
        sys.exit(3)

    await asyncio.wait_for(asyncio.create_task(leave()), 5)


async def stops_the_loop(payload):
    asyncio.get_running_loop().stop()
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()
    await asyncio.sleep(0.01)


async def branches(payload):
    async def fail():
        await asyncio.sleep(0.01)
        log("raised", payload)
        raise ValueError("declined")

    if payload.get("calm"):
        return log("start", payload)
    if payload["how"] == "gather":
        await asyncio.gather(gated(payload), fail())
    elif payload["how"] == "forget":
        asyncio.create_task(gated(payload))
        return log("raised", payload)
    else:
        job = asyncio.get_running_loop().run_in_executor(ThreadPoolExecutor(), block, payload)
        await asyncio.gather(job, fail())


class Hostile:
    def __repr__(self):
        raise SystemExit


@tool(read_only=True)
def reports(payload):
    for value in (10**5000, [10**5000], Hostile()):
        progress("n", value)
        progress(value if type(value) is not list else "list", 1)
        time.sleep(0.6 if type(value) is int else 0)


async def blocks(payload):
    log("start", payload)
    block(payload)


@tool(read_only=True, timeout=0.3)
async def spins(payload):
    while True:
        pass


@tool(read_only=True, timeout=0.05)
def hangs(payload):
    log("start", payload)
    block(payload)


@tool(read_only=True)
def segfaults(payload):
    log("start", payload)
    logging.info("about to read address 0")
    if not is_open(payload):
        ctypes.string_at(0)


@tool(read_only=True)
def matches(payload):
    log("start", payload)
    re.match("(a+)+$", "a" * 64 + "b")


@tool(read_only=True, timeout=0.5)
def matches_briefly(payload):
    matches(payload)


def pays_and_dies(payload):
    log("start", payload)
    os.kill(os.getpid(), 9)


def shells_out(payload):
    # One child can be found only by its group, and one only by its environment.
    plain = subprocess.Popen(["sleep", "600"], env={"PATH": os.defpath})
    detached = subprocess.Popen(["sleep", "600"], start_new_session=True)
    (forked := multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])).start()
    log("start", payload, children=[plain.pid, detached.pid, forked.pid])
    plain.wait()


def runs_a_program(payload):
    subprocess.run(program(payload), shell=True, check=True)


def program(payload):
    log("start", payload)
    return f'until [ -e "$WORLD/{payload["id"]}.open" ]; do sleep 0.02; done'


async def awaits_a_program(payload):
    process = await asyncio.create_subprocess_shell(program(payload))
    await process.wait()


def leaves_a_bomb(payload):
    def explode():
        block(payload)
        ctypes.string_at(0)

    log("start", payload)
    threading.Thread(target=explode).start()
"""
INNOCENT = {"sync": "plain", "async": "plain_async"}


def add_agents(world, *tools, **fields):
    """An agent for each of these tools of `TOOLS`, named after it, and the two innocent ones."""
    world.write({"tools/poison.py": dedent(TOOLS)})
    for name, tool in INNOCENT.items():
        world.agent(name, tool, max_concurrent_runs=50)
    for tool in tools:
        terms = {"retry_options": {"attempts": 1}} | fields
        world.agent(tool.replace("_", "-"), "", tool_name=f"poison.{tool}", **terms)


def start_innocents(world, count=2, agents=INNOCENT):
    """Undeclared writes, in flight until they are opened."""
    sent = [world.send(agent, "gate") for agent in agents for _ in range(count)]
    return [each.started() for each in sent]


@contextmanager
def beside_innocents(world, agents=INNOCENT):
    """They are in flight throughout, and must never notice."""
    innocents = start_innocents(world, agents=agents)
    yield innocents
    for sent in innocents:
        sent.open()
    for sent in innocents:
        assert (sent.result()["status"], len(sent.log())) == ("completed", 1)
        assert losses(sent) == 0


def losses(sent):
    return [line["event"] for line in sent.show()["history"]].count("lease_lost")


def tracebacks(sent):
    return "\n".join(each["text"] for each in sent.show()["tracebacks"])


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
