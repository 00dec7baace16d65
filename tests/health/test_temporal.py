"""Workflows on a real Temporal development server, watched by two health nodes."""

import asyncio
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta

import pytest
from support.receipts import ago
from support.system import System
from support.waiting import wait_until
from temporalio import activity, workflow
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from keylane.health.temporal import activity_run
from keylane.local.files import cache_folder
from keylane.local.ports import LOOPBACK, free_port
from keylane.local.process import ChildProcess
from keylane.local.programs import _from_conda_forge
from keylane.receipts import Receipts
from keylane.streams.topics import ensure_topics

AT_ONCE = RetryPolicy(timedelta(milliseconds=50))
SIX = ["working", "waiting", "stuck", "uncertain_effect", "false_success", "healthy_complete"]


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("temporal")
    program = _from_conda_forge("temporalio-cli", 1, cache_folder()) / "bin" / "temporal"
    port = free_port()
    options = [f"--ip={LOOPBACK}", f"--port={port}", "--headless", "--log-level=error"]
    options += [f"--http-port={free_port()}", f"--metrics-port={free_port()}"]
    options += ["--dynamic-config-value=frontend.enableServerVersionCheck=false"]
    env = {"HOME": str(folder), "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
    command = [program, "server", "start-dev", *options]
    server = ChildProcess(command, env=env, stdout=subprocess.DEVNULL)

    def listening():
        assert server.process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, port)) == 0

    try:
        wait_until(listening, "Temporal")
        yield f"{LOOPBACK}:{port}"
    finally:
        server.end(signal.SIGKILL)


class Activities:
    def __init__(self, receipts, client):
        self.receipts = receipts
        self.client = client

    @activity.defn(name="sync")
    def fail_check(self, scene: str) -> None:
        asyncio.run(activity_run(self.receipts, self.client)).deliverable("report", passed=False)

    @activity.defn(name="act")
    async def act(self, scene: str) -> None:
        run = await activity_run(self.receipts)
        if scene == "waiting":
            run.wait("approval", owner="ana", deadline=ago(-3600), resume_token="t")
        elif scene == "uncertain_effect":
            run.effect("op1", "mail.send", "unknown")
        elif scene == "healthy_complete":
            run.deliverable("report", passed=True)
        elif scene == "working":
            run.progress("rows", 1)
        elif scene == "stuck":
            # Only Temporal's heartbeats keep it from being silent.
            run.running(stuck_after=1, heartbeat_timeout=4)
            while True:
                activity.heartbeat("a secret detail")
                await asyncio.sleep(0.2)


@workflow.defn
class Scene:
    @workflow.run
    async def run(self, scene: str) -> None:
        if scene == "continues":
            workflow.continue_as_new("held")
        if scene == "fails" or (scene in ("retried", "reused") and workflow.info().attempt == 1):
            raise ApplicationError("a secret message")
        if scene == "reset" and workflow.info().run_id == workflow.info().first_execution_run_id:
            raise ApplicationError("until it is reset")
        await self.act(scene)
        if scene not in ("false_success", "healthy_complete", "reused"):
            await workflow.wait_condition(lambda: self.released)
            await self.act("healthy_complete")

    released = False

    @workflow.signal
    def release(self) -> None:
        self.released = True

    async def act(self, scene):
        limits = {
            "start_to_close_timeout": timedelta(hours=1),
            "heartbeat_timeout": timedelta(seconds=60),
        }
        await workflow.execute_activity(
            "sync" if scene == "false_success" else "act", scene, **limits
        )


class Temporal:
    """A client and a worker, on an event loop of their own."""

    def __init__(self, address, receipts):
        self.loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()
        self.call(self._start(address, receipts))

    async def _start(self, address, receipts):
        self.client = await Client.connect(address)
        activities = Activities(receipts, self.client)
        self.worker = Worker(
            self.client,
            task_queue="scenes",
            workflows=[Scene],
            activities=[activities.act, activities.fail_check],
            activity_executor=ThreadPoolExecutor(10),
            max_concurrent_activities=10,
            workflow_runner=UnsandboxedWorkflowRunner(),
            max_heartbeat_throttle_interval=timedelta(seconds=0.3),
        )
        await self.worker.__aenter__()

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(60)

    def start(self, name, scene=None, **options):
        options |= {"id": name, "task_queue": "scenes"}
        return self.call(self.client.start_workflow(Scene.run, scene or name, **options))

    def describe(self, name):
        return self.call(self.client.get_workflow_handle(name).describe())

    def close(self):
        self.call(self.worker.shutdown())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()


@pytest.fixture(scope="module")
def watched(services, address, tmp_path_factory):
    env = {"KEYLANE_TEMPORAL_ADDRESS": address, "KEYLANE_TEMPORAL_POLL_SECONDS": "0.3"}
    with System(services, tmp_path_factory.mktemp("watched"), env) as system:
        ensure_topics(system.settings)
        with Receipts(system.settings) as receipts:
            temporal = Temporal(address, receipts)
            try:
                temporal.call(temporal.start("earlier", "healthy_complete").result())
                for _ in range(2):
                    temporal.call(temporal.start("reused", retry_policy=AT_ONCE).result())
                nodes = [
                    system.start("health", env={"KEYLANE_DATABASE_URL": None}, wait=False)
                    for _ in range(2)
                ]
                for node in nodes:
                    node.wait_ready()
                yield system, temporal
            finally:
                temporal.close()


def records(system, name):
    return [each for each in system.read("verdicts") if each["workflow_id"] == name]


def reaches(system, name, verdict):
    def reached():
        last = records(system, name)[-1:]
        return last and last[0]["verdict"] == verdict and last[0]

    return wait_until(reached, f"{name} to be {verdict}")


def test_six_verdicts_where_temporal_shows_two_statuses(watched):
    system, temporal = watched
    for name in SIX:
        temporal.start(name)
    for name in SIX:
        reaches(system, name, name)
    statuses = [temporal.describe(name).status.name for name in SIX]
    assert statuses == ["RUNNING"] * 4 + ["COMPLETED"] * 2

    def heartbeats():
        own = [each for each in system.read("health") if each["workflow_id"] == "stuck"]
        return {each["at"] for each in own if each["kind"] == "heartbeat"}

    wait_until(lambda: len(heartbeats()) > 4, "the activity's heartbeats")
    wait_until(lambda: "alive" in records(system, "stuck")[-1]["reason"])
    assert not any(b"secret" in message.value() for message in system.messages("health"))


@pytest.mark.parametrize("name", ["continues", "retried"])
def test_a_new_execution_is_not_an_end(watched, name):
    system, temporal = watched
    first = temporal.start(name, retry_policy=AT_ONCE)
    wait_until(lambda: temporal.describe(name).run_id != first.result_run_id)
    second_began = temporal.describe(name).start_time

    def heard_of_second():
        own = [each for each in system.read("health") if each["workflow_id"] == name]
        return second_began in [datetime.fromisoformat(each["at"]) for each in own]

    wait_until(heard_of_second)
    reaches(system, name, "working")
    temporal.call(first.signal(Scene.release))
    reaches(system, name, "healthy_complete")
    own = [each for each in system.read("health") if each["workflow_id"] == name]
    assert {each["run_id"] for each in own} == {first.result_run_id}
    ends = {
        (each["status"], each["at"]) for each in own if each.get("status", "running") != "running"
    }
    assert [status for status, _ in ends] == ["completed"]


def test_a_workflow_id_used_twice_is_two_runs_and_their_retries_are_no_failures(watched):
    system, _ = watched

    def both_attempts_of_both():
        own = [each for each in system.read("health") if each["workflow_id"] == "reused"]
        beats = {each["at"] for each in own if each["kind"] == "heartbeat"}
        ended = {each["run_id"] for each in own if each.get("status") == "completed"}
        return (len(beats), len(ended)) == (4, 2) and own

    assert "failed" not in {each.get("status") for each in wait_until(both_attempts_of_both)}


def test_endings_and_backoff(watched):
    system, temporal = watched
    temporal.start("fails")
    temporal.start("backs-off", "fails", retry_policy=RetryPolicy(timedelta(hours=1)))
    temporal.call(temporal.start("terminated", "held").terminate())
    reaches(system, "earlier", "healthy_complete")
    reaches(system, "fails", "failed")
    reaches(system, "terminated", "cancelled")
    assert reaches(system, "backs-off", "waiting")["evidence"]["wait"]["owner"] == "temporal"


def test_a_failed_workflow_that_is_reset_is_working_again(watched):
    system, temporal = watched
    first = temporal.start("reset")
    reaches(system, "reset", "failed")
    request = ResetWorkflowExecutionRequest(
        namespace="default",
        workflow_execution={"workflow_id": "reset", "run_id": first.result_run_id},
        workflow_task_finish_event_id=4,
        request_id="b7f9c0de-0000-4000-8000-000000000001",
    )
    temporal.call(temporal.client.workflow_service.reset_workflow_execution(request))
    assert reaches(system, "reset", "working")["run_id"] == first.result_run_id
    temporal.call(temporal.client.get_workflow_handle("reset").signal(Scene.release))
    reaches(system, "reset", "healthy_complete")


def test_a_wrong_namespace_is_named(watched):
    system, _ = watched
    node = system.start("health", env={"KEYLANE_TEMPORAL_NAMESPACE": "nowhere"}, wait=False)
    assert node.wait() == 2
    assert "refuses to list the namespace nowhere" in node.log
    assert "Traceback" not in node.log


def test_a_key_is_never_sent_in_the_clear_unasked(watched):
    system, _ = watched
    node = system.start("health", env={"KEYLANE_TEMPORAL_API_KEY": "hush"}, wait=False)
    wait_until(lambda: "Cannot watch Temporal" in node.log, "TLS to fail on a plain server")
    assert node.get("/readyz")[0] == 503
    assert "hush" not in node.log
    assert node.stop() == 0
