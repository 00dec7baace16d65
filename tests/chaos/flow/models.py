"""The model providers of a chaos run, which note every request as the destination does."""

import json
import re
import threading
import time

from chaos.agents import PROVIDER_RATE, RETRY_AFTER_SECONDS
from chaos.records import Handed, Request
from support.provider import KEY, Provider, calls, fails, says

THINKING_SECONDS = 0.8  # over a chat's last reply, so that a message can interrupt it
REFUSED = "refused"  # the start of a key whose first request gets a 429


class Models(Provider):
    """`scripted` has no limit. `limited` has one, and answers some requests with a 429."""

    def __init__(self, records):
        super().__init__()
        self._records, self._lock = records, threading.Lock()
        self._refused, self._repeated = set(), set()
        self.env |= {
            "KEYLANE_PROVIDER_LIMITED_BASE_URL": self.url.replace("/v1", "/limited/v1"),
            "KEYLANE_PROVIDER_LIMITED_API_KEY": KEY,
            "KEYLANE_PROVIDER_LIMITED_RATE_LIMIT": str(PROVIDER_RATE),
        }
        self.script("chat", self._chat)
        self.script("answer", self._answer_or_refuse)
        self.script("desk", self._desk)

    def _desk(self, request):
        """It asks for its event's write, and then answers whatever it is told."""
        if any(message["role"] == "tool" for message in request.body["messages"]):
            return says("noted")
        event = json.loads(next(text for text in request.texts if '"sent"' in (text or "")))
        key, n, [tool] = event["key"], event["n"], request.tools
        at, run_id = time.monotonic_ns(), request.system.split()[0]
        self._records.handed.append(Handed(at, run_id, "desk", key, (n,), n))
        return calls((tool, {"key": key, "n": n}))

    def _answer_or_refuse(self, request):
        agent, key, n = request.texts[-1].split()
        with self._lock:
            seen = Request(time.monotonic_ns(), agent, key, int(n), "/limited/" in request.path)
            self._records.requests.append(seen)
            if seen.limited and key.startswith(REFUSED) and key not in self._refused:
                seen.refused = True
                self._refused.add(key)
                return fails(429, "slow down", retry_after=RETRY_AFTER_SECONDS)
        return says(n)

    def _chat(self, request):
        """It refunds what it has not been shown as refunded. Now and then it repeats a refund."""
        shown = next(text for text in request.texts if '"_events"' in (text or ""))
        events = json.loads(shown)["_events"]
        payload, key = events[-1], events[-1]["key"]
        receipts = frozenset(map(int, re.findall(r"receipt-(\d+)", json.dumps(request.body))))
        given = tuple(event["n"] for event in events), payload["n"], receipts
        at, run_id = time.monotonic_ns(), request.system.split()[0]
        self._records.handed.append(handed := Handed(at, run_id, "chat", key, *given))
        [tool] = request.tools
        for n in (event["n"] for event in events if event["pays"]):
            if n not in receipts and (key, n, False) not in self._records.approvals:
                return calls((tool, {"n": n}))
        earlier = receipts - {payload["n"]}
        if payload.get("forgets") and earlier and run_id not in self._repeated:
            self._repeated.add(run_id)
            return calls((tool, {"n": min(earlier)}))
        time.sleep(payload.get("thinks", THINKING_SECONDS))
        handed.answered = time.monotonic_ns()
        return says(str(payload["n"]))
