"""A system whose chat agents refund with approval, and wait for none."""

import os
from pathlib import Path

from support.chats import PLAIN_TEXT, Chats
from support.provider import calls, says
from support.waiting import wait_until
from support.world import Sent

from keylane.operations import waits

TOOLS = """
    import os, threading
    from pathlib import Path
    from keylane import Happened, NotHappened, tool

    def _file(order, name):
        return Path(os.environ["WORLD"], f"{order}.{name}")

    def _pass(point, order):
        if point == order and os.environ.get("DOOMED"):
            _file(order, "reached").touch()
            threading.Event().wait()

    def _act(name, order):
        _pass(f"before {name}", order)
        with _file(order, name).open("a") as effects:
            effects.write("x")
        _pass(f"after {name}", order)

    def _find_refund(order):
        return Happened("refunded") if _file(order, "refund").exists() else NotHappened()

    def _find_notice(arguments):
        return Happened() if _file(arguments["order"], "notice").exists() else NotHappened()

    @tool(reconcile=_find_refund, settle=0)
    def refund(order: str):
        _act("refund", order)
        return "refunded"

    @tool(reconcile=_find_notice, settle=0)
    def tell(arguments):
        _act("notice", arguments["order"])
"""


def usual(request):
    """Refunds what a message names, and otherwise repeats what it was last told."""
    text = request.texts[-1]
    if request.roles[-1] == "user" and text.startswith("refund "):
        return calls(("refund", {"order": text.removeprefix("refund ")}))
    return says(text)


class Desk(Chats):
    def chat(self, name, on_conflict="queue", timeout=3600, **fields):
        approval = {"tools": ["shop.refund"], "wait": False, "notify": "shop.tell"}
        own = {
            "tools": ["shop.refund"],
            "concurrency": {"key": "key", "on_conflict": on_conflict},
            "session": {"key": "input.key"},
            "approval": approval | {"owner": "finance", "timeout": timeout},
        }
        self.llm(name, **own | fields)
        self.write({f"middleware/{name}.py": PLAIN_TEXT, "tools/shop.py": TOOLS})
        self.script(name, usual)

    def refund(self, agent, order):
        return self.ask(agent, key=order, text=f"refund {order}")

    def approval(self, sent):
        def listed():
            return [it for it in waits.list_approvals(self.db) if it.run_id == sent.run_id]

        [approval] = wait_until(listed, what="its approval")
        return approval.resume_token

    def approve(self, sent):
        decided = waits.decide_approval(self.db, self.approval(sent), True, "ana")
        return Sent(self, decided.linked_run, sent.payload)

    def linked(self, sent):
        """The results of its linked runs."""
        return [it for it in self.results() if it["context"].get("approval_of") == sent.run_id]

    def times(self, order, name="refund"):
        path = Path(self.world, f"{order}.{name}")
        return os.path.getsize(path) if path.exists() else 0
