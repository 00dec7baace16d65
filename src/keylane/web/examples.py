"""A `curl` command for each route. What names an item is a shell variable."""

import json
import re
from typing import Any, NamedTuple

from keylane.web.reference import Route

# What each variable holds. A path's parameter is the variable of its name.
VARIABLES = {
    "AGENT": "an agent's name",
    "BULK_ID": "the id that POST /bulk answered with",
    "CHOICE": "migrate, replan or abort",
    "KEY": "the key, or the subject, that names a person",
    "LETTER_ID": "a dead letter's letter_id",
    "NAME": "the signal's name",
    "RUN_ID": "a run's run_id",
    "SESSION_ID": "a session's session_id",
    "SHA256": "the sha256 of one of the run's artifacts",
    "STATE_ID": "a state's state_id",
    "TOKEN": "the resume_token of what is decided",
}


class _Sent(NamedTuple):
    """What a route's example has beyond its path."""

    query: str = ""
    body: Any = None
    option: str = ""


_SENT = {
    "submit_event": _Sent(
        "wait=30",
        {"order": {"id": "A-1042", "items": [{"price": 4, "quantity": 3}]}},
        '-H "Idempotency-Key: order-1042"',
    ),
    "show_result": _Sent("wait=30"),
    "list_runs": _Sent("status=failed&limit=20"),
    "download_artifact": _Sent(option="--output artifact"),
    "retry_failed": _Sent(body={"since": "2026-01-15T12:00:00Z"}),
    "preview_bulk_action": _Sent(body={"action": "retry", "agent": "$AGENT", "since": "2h"}),
    "search": _Sent("text=A-1042"),
    "search_payloads": _Sent("text=1042&since=1d"),
    "approve": _Sent(body={"reason": "checked with finance"}),
    "reject": _Sent(body={"reason": "over the limit"}),
    "withdraw": _Sent(body={"reason": "settled by phone"}),
    "send_signal": _Sent("resume_token=$TOKEN", {"depot": "north"}),
    "signal_key": _Sent("key=A-1042", {"amount": 12}, '-H "Idempotency-Key: payment-7"'),
    "effect_happened": _Sent(body={"charge": "ch_1"}),
    "acknowledge_verdict": _Sent(
        body={"workflow_id": "$AGENT", "run_id": "$RUN_ID", "verdict": "false_success"}
    ),
    "acknowledge_verdicts": _Sent(body={"verdict": "failed", "dry_run": True}),
    "replay_dead_letters": _Sent(body={"dry_run": True}),
    "dismiss_dead_letters": _Sent(body={"dry_run": True}),
    "preview_erasure": _Sent(body={"key": "$KEY"}),
    "erase": _Sent(body={"key": "$KEY", "agents": ["$AGENT"]}),
}
_VARIABLE = re.compile(r"\$([A-Z][A-Z0-9_]*)")


class Example(NamedTuple):
    command: str
    variables: dict[str, str]


def example_of(route: Route, origin: str) -> Example:
    sent = _SENT.get(route.name, _Sent())
    path = re.sub(r"{(\w+)}", lambda name: f"${name[1].upper()}", route.path)
    path = path.replace("$OPERATION_ID", "$TOKEN")  # which names one attempt
    address = f"{origin}{path}?{sent.query}".rstrip("?")
    method = "" if route.method == "GET" else f"-X {route.method} "
    body = _VARIABLE.sub(r"""'"\g<0>"'""", json.dumps(sent.body))
    lines = [
        f'curl {method}"{address}"',
        '-H "Authorization: Bearer $KEYLANE_API_TOKEN"',
        sent.option,
        "" if sent.body is None else f"--json '{body}'",
    ]
    used = _VARIABLE.findall(address + body)
    return Example(" \\\n  ".join(filter(None, lines)), {name: VARIABLES[name] for name in used})
