"""The real store and the sandbox's, each behind the same few methods."""

import asyncio
import json

import msgspec
from msgspec import Raw

from keylane import Happened
from keylane.artifacts.store import Artifacts
from keylane.errors import Conflict, NotFound, UsageError
from keylane.journal import entries as e
from keylane.journal.changes import as_text
from keylane.messages.dispatch import Admit
from keylane.messages.results import ENDED
from keylane.operations.waits import signal
from keylane.store.arguments import admit_arguments, change_arguments
from keylane.store.database import connect, open_connection, scalar
from keylane.store.migrate import migrate
from keylane.store.pool import Pool
from keylane.store.sessions import PostgresSessions
from keylane.store.sql import SQL
from keylane.testing.memory import Memory
from support.delivery import call
from support.waiting import wait_until

JSON = {"Content-Type": "application/json"}
REFUSALS = {400: UsageError, 404: NotFound, 409: Conflict, 413: UsageError, 422: UsageError}


class PostgresStore:
    """Through the statements that the intake, a worker and an operation send."""

    def __init__(self, settings):
        migrate(settings)
        self._db, self._pool = open_connection(settings), Pool(settings)
        self._runner = asyncio.Runner()
        self._sessions = PostgresSessions(self._pool)

    def close(self):
        self._runner.run(self._pool.close())
        self._runner.close()
        self._db.close()

    def session(self, method, *arguments):
        return self._runner.run(getattr(self._sessions, method)(*arguments))

    def now(self):
        return scalar(self._db, SQL["now"])

    def admit(self, event, payload):
        admission = Admit(event=event, payload=Raw(payload), seq=0, state="ready", at=event.at)
        admitted = admission, msgspec.json.encode(admission)
        self._db.execute(SQL["admit"], ("[]", *admit_arguments([admitted])))

    def apply(self, change):
        self._db.execute(SQL["apply_changes"], change_arguments([change]))

    def rows(self, run_id):
        found = self._db.execute(SQL["read_journal"], {"run_id": run_id})
        return e.decode_journal(body for (body,) in found)

    def decision(self, token):
        values = {"token": token, "expired": as_text(e.EXPIRED)}
        decision = scalar(self._db, SQL["read_decision"], values)
        return decision and msgspec.json.decode(decision, type=e.Decision)

    def keep_signal(self, run_id, name, decision):
        detail = as_text({"by": decision.by, "name": name})
        values = {"run_id": run_id, "name": name, "decision": as_text(decision), "detail": detail}
        assert scalar(self._db, SQL["keep_signal"], values)


class MemoryStore(Memory):
    def session(self, method, *arguments):
        return asyncio.run(getattr(self.sessions, method)(*arguments))


class NodeEnvironment:
    """A node with every role, used as a `Sandbox` is."""

    def __init__(self, system):
        self._system = system
        self.settings, self.topic = system.settings, system.topic
        system.start()

    def deploy(self, directory):
        nodes = self._system.nodes
        nodes[0].stop()
        self._system.start(directory=directory)
        nodes.insert(0, nodes.pop())  # the first is the one that `call` asks

    def run(self, agent, payload):
        run_id = self.call("POST", f"/agents/{agent}/events", payload)["run_id"]
        return NodeRun(self, run_id).settled()

    def burst(self, agent, events):
        sent = [self.call("POST", f"/agents/{agent}/events", each)["run_id"] for each in events]
        return [NodeRun(self, run_id).settled() for run_id in sent]

    def call(self, method, path, body=None):
        status, answer = call(self._system, method, path, body, JSON)
        if status in REFUSALS:
            raise REFUSALS[status](answer["error"])
        assert status < 300, answer
        return answer

    def receipts(self):
        sent = dict.fromkeys(message.value() for message in self._system.messages("health"))
        return [json.loads(value) for value in sent]  # the outbox may repeat


class NodeRun:
    """A `SandboxRun`, over the API."""

    def __init__(self, environment, run_id):
        self.id = run_id
        self._environment = environment
        self._call = environment.call

    def __getattr__(self, name):
        return self.show()[name]

    @property
    def quarantine(self):
        return self.show()["quarantine"] or []

    @property
    def answer(self):
        return NodeRun(self._environment, self.collected_into or self.id)

    @property
    def approvals(self):
        listed = self._call("GET", "/approvals")["items"]
        return [each for each in listed if each["run_id"] == self.id]

    @property
    def receipts(self):
        return [each for each in self._environment.receipts() if each["run_id"] == self.id]

    def show(self):
        return self._call("GET", f"/runs/{self.id}")

    def settled(self):
        def at_rest():
            try:
                run = self.show()
            except NotFound:
                return False
            if run["status"] != "waiting":
                return run["status"] in (*ENDED, "quarantined")
            # A signal that is kept for later has a name, and wakes nothing.
            events = [line["event"] for line in run["history"] if "name" not in line["detail"]]
            kinds = {wait["kind"] for wait in run["waits"] if wait["state"] == "open"}
            return events[-1] == "suspended" and kinds & {"approval", "signal", "effect"}

        wait_until(at_rest, what="the run to end or to wait")
        return self

    def approve(self, token=None, *, reason=None):
        return self._decide("approve", token, reason)

    def reject(self, token=None, *, reason=None):
        return self._decide("reject", token, reason)

    def signal(self, name, value=None):
        """As the command does. The API hangs up on a large body before it has all been sent."""
        settings, data = self._environment.settings, json.dumps(value).encode()
        with connect(settings) as db:
            signal(db, Artifacts(settings), self.id, name, data, "operator")
        return self.settled()

    def resolve(self, answer):
        [effect] = self.effects
        happened = isinstance(answer, Happened)
        path = f"/effects/{effect['operation_id']}/{'happened' if happened else 'not-happened'}"
        self._call("POST", path, answer.result if happened else None)
        return self.settled()

    def wait(self):
        """Only for a run that its next deadline ends."""
        wait_until(lambda: self.status in ENDED, what="the deadline")
        return self

    def cancel(self):
        return self._act("cancel")

    def migrate(self, function=None):
        return self._act("migrate", function and {"function": function})

    def replan(self):
        return self._act("replan")

    def retry(self):
        action = "reopen" if self.status == "completed" else "retry"
        linked = self._call("POST", f"/runs/{self.id}/{action}")["run_id"]
        return NodeRun(self._environment, linked).settled()

    def _act(self, action, body=None):
        self._call("POST", f"/runs/{self.id}/{action}", body)
        return self.settled()

    def _decide(self, action, token, reason):
        token = token or self.approvals[0]["resume_token"]
        self._call("POST", f"/approvals/{token}/{action}", reason and {"reason": reason})
        return self.settled()
