"""A system whose agents use the scripted tools, and the test's side of their logs and gates."""

import json
import secrets
from functools import cached_property
from pathlib import Path

import yaml

from keylane.artifacts.store import Artifacts
from keylane.operations.events import Sender
from keylane.operations.runs import resolve_ids
from keylane.store.database import open_connection
from keylane.streams.clients import read_to_end
from support.as_dicts import show_run
from support.system import System
from support.waiting import wait_until

TOOLS = Path(__file__).with_name("scripted_tools.py")


class World(System):
    def __init__(self, services, folder, env=None):
        self.world = Path(folder, "world")
        self.world.mkdir()
        super().__init__(services, folder, {"WORLD": self.world, **(env or {})})
        self.write({"tools/script.py": TOOLS.read_bytes()})

    def __exit__(self, *exception):
        if db := vars(self).pop("db", None):
            db.close()
        super().__exit__(*exception)

    @cached_property
    def db(self):
        return open_connection(self.settings)

    @cached_property
    def sender(self):
        return Sender(self.settings)

    @property
    def artifacts(self):
        return Artifacts(self.settings)

    def agent(self, name, tool, on_conflict="queue", **fields):
        defaults = {
            "name": name,
            "description": name,
            "type": "tool",
            "tool_name": f"script.{tool}",
            "max_concurrent_runs": 10,
            "concurrency": {"key": "key", "on_conflict": on_conflict},
            "retry_options": {"initial_delay": 0.1},
        }
        self.write({f"agents/{name}.yaml": yaml.safe_dump(defaults | fields)})

    def send(self, agent, *do, **payload):
        """An event with a key of its own, unless one is given."""
        name = secrets.token_hex(6)
        payload = {"id": name, "key": name, "do": do or ["ok"], **payload}
        return Sent(self, self.sender.send(agent, json.dumps(payload).encode()), payload)


class Sent:
    """One event, and its run."""

    def __init__(self, world, run_id, payload):
        self._world = world
        self.run_id = run_id
        self.payload = payload
        self.key = payload["key"]

    def log(self, what="start"):
        path = self._world.world / f"{self.payload['id']}.log"
        lines = path.read_text().splitlines() if path.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["what"] == what]

    def started(self, times=1):
        wait_until(lambda: len(self.log()) >= times, what=f"start {times} of {self.payload}")
        return self

    def open(self):
        (self._world.world / f"{self.payload['id']}.open").touch()
        return self

    def show(self):
        wait_until(lambda: resolve_ids(self._world.db, [self.run_id]), what="its admission")
        return show_run(self._world.db, self.run_id)

    def reaches(self, status):
        return wait_until(lambda: (run := self.show())["status"] == status and run, what=status)

    def result(self):
        [result] = wait_until(
            lambda: [each for each in self._world.results() if each["run_id"] == self.run_id],
            what=f"the result of {self.payload}",
        )
        return result

    def judged(self, verdict):
        def latest():
            found = self._world.verdicts().get(self.run_id, {})
            return found.get("verdict") == verdict and found

        return wait_until(latest, what=f"the verdict {verdict}")

    def receipts(self, kind=None, slot=False):
        """Those about waiting for a slot only if asked: on a busy machine any run may send one."""
        settings = self._world.settings
        sent = read_to_end(settings, settings.topic("health"))
        every = map(json.loads, dict.fromkeys(m.value() for m in sent))  # the outbox may repeat
        every = (r for r in every if (r.get("wait_id") == "slot") == slot)
        return [r for r in every if r["run_id"] == self.run_id and kind in (None, r["kind"])]


def most_at_once(sent):
    """The largest number of these events' calls that overlapped."""
    moves = [
        (entry["at"], change)
        for each in sent
        for what, change in (("start", 1), ("end", -1))
        for entry in each.log(what)
    ]
    level = most = 0
    for _, change in sorted(moves):
        level += change
        most = max(most, level)
    return most
