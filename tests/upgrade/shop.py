"""A system with the samples' project, its scripted model and its log of calls."""

import json
import shutil
from contextlib import contextmanager

import psycopg
from support.provider import Provider, calls, says
from support.services import remove_environment
from support.system import System
from upgrade.samples import ENVIRONMENT, SAMPLES

CENTURY_IN_DAYS = 36500


class Shop(System):
    def __init__(self, services, folder, provider):
        self.calls_path = folder / "calls.jsonl"
        self.model = provider.script("model", _reply)
        env = {
            "KEYLANE_ENVIRONMENT": ENVIRONMENT,
            "KEYLANE_RETENTION_DAYS": CENTURY_IN_DAYS,  # so that the samples do not expire
            "CALLS": self.calls_path,
            "LOGNAME": "ana",  # who the commands act as
        }
        super().__init__(services, folder, env | provider.env)
        shutil.copytree(SAMPLES / "project", self.directory, dirs_exist_ok=True)
        self.calls_path.touch()

    def calls(self):
        return [json.loads(line) for line in self.calls_path.read_text().splitlines()]

    def send(self, agent, *events):
        """The run ids, by the events' ids."""
        lines = "\n".join(json.dumps({"key": event["id"]} | event) for event in events)
        sent = self.json("send", agent, "--file", "-", input=lines)
        return {event["id"]: each["run_id"] for event, each in zip(events, sent, strict=True)}


@contextmanager
def open_shop(services, folder):
    """The environment's name is fixed, so those who share the services take turns."""
    with psycopg.connect(services.database, autocommit=True) as turn:
        turn.execute("select pg_advisory_lock(hashtext(%s))", [ENVIRONMENT])
        remove_environment(services, ENVIRONMENT)
        with Provider() as provider, Shop(services, folder, provider) as shop:
            yield shop


def _reply(request):
    """Calls the tool as the event says, then answers. Asked with no tools, it only answers."""
    if not request.tools:
        return says("A few words.")
    if request.roles[-1] == "tool":
        return says(f"Done: {json.loads(request.texts[-1])['wrote']}.")
    return calls(("write", {"what": json.loads(request.texts[-1])["wish"]}))
