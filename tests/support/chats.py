"""A system whose LLM agents talk to the scripted provider, each to a model of its own name."""

import json
import threading

import yaml

from keylane.operations.sessions import list_sessions
from keylane.operations.waits import resolve_effect
from support.as_dicts import sessions
from support.provider import Provider
from support.waiting import wait_until
from support.world import Sent, World


class Chats(World):
    def __init__(self, services, folder):
        self.provider = Provider()
        self.script = self.provider.script
        super().__init__(services, folder, self.provider.env)

    def __enter__(self):
        self.provider.__enter__()
        return super().__enter__()

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self.provider.__exit__()

    def llm(self, name, **fields):
        defaults = {
            "name": name,
            "description": name,
            "model": f"scripted/{name}",
            "max_concurrent_runs": 30,
            "retry_options": {"initial_delay": 0.05},
        }
        self.write({f"agents/{name}.yaml": yaml.safe_dump(defaults | fields)})

    def ask(self, agent, **payload):
        run_id = self.sender.send(agent, json.dumps(payload).encode())
        return Sent(self, run_id, {"key": None} | payload)

    def answer(self, agent, **payload):
        """The output of a run that must complete."""
        result = self.ask(agent, **payload).result()
        assert result["status"] == "completed", result["error"]
        return result["output"]

    def error(self, agent, **payload):
        """The error of a run that must fail."""
        result = self.ask(agent, **payload).result()
        assert result["status"] == "failed", result
        return result["error"]

    def resolve(self, effect, happened, result=None):
        resolve_effect(self.db, self.artifacts, effect["operation_id"], happened, result, "ana")

    def session(self, agent, key=None):
        found = [row for row in list_sessions(self.db, agent, limit=None) if row.key == key]
        if not found:
            return None
        return sessions.show_session(self.db, self.artifacts, found[0].session_id)

    def stored(self, agent, key=None):
        """The texts of a session's messages."""
        return [message["text"] for message in self.session(agent, key)["messages"]]


# Middleware that gives the model the payload's `text`, so that a request reads as a dialogue.
PLAIN_TEXT = """
def before(content, context):
    context.update(context["payload"].get("context", {}))
    return {"role": "user", "parts": [{"text": context["payload"].get("text", "hello")}]}
"""


class Held:
    """A reply that the provider holds back until it is released."""

    def __init__(self, reply, longest=240):
        self._reply, self._longest = reply, longest
        self._asked, self._released = threading.Event(), threading.Event()

    def __call__(self, request):
        self._asked.set()
        self._released.wait(self._longest)
        return self._reply

    def asked(self):
        wait_until(self._asked.is_set, what="the request")

    def release(self):
        self._released.set()
