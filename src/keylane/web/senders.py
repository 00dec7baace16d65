"""What a send token reaches: sending, and the runs whose ids were made for it.

Such an id ends in a digest of its beginning and its sender's name. So it says whose it is before
its run is stored, as a dead letter, and after the token has been changed. No secret is needed,
since nobody chooses the id of another's run.
"""

import re
from hashlib import blake2b

from starlette.exceptions import HTTPException

from keylane.ids import new_run_id

_MARK_DIGITS = 10
_RUN = r"/api/v1/runs/(?P<run_id>[^/]+)"
_REACHED = [
    ("POST", re.compile(r"/api/v1/agents/[^/]+/events")),
    ("GET", re.compile(rf"{_RUN}(/result|/artifacts/[^/]+)?")),
    ("POST", re.compile(rf"{_RUN}/signals/.+")),
]


def _marked(run_id: str, environment: str, name: str) -> str:
    start = run_id[: 32 - _MARK_DIGITS]
    text = f"{environment}/{name}/{start}".encode(errors="replace")
    return start + blake2b(text, digest_size=_MARK_DIGITS // 2, person=b"sender").hexdigest()


def new_id_for(environment: str, name: str) -> str:
    return _marked(new_run_id(), environment, name)


def was_made_for(run_id: str, environment: str, name: str) -> bool:
    return run_id == _marked(run_id, environment, name) and len(run_id) == 32


def own_event_id(name: str, key: str) -> str:
    """So that a sender's event is never the duplicate of another's, nor makes that one."""
    return f"sender/{name}/{key}"


def require_reach(method: str, path: str, environment: str, name: str) -> None:
    matches = (pattern.fullmatch(path) for allowed, pattern in _REACHED if allowed == method)
    if not (found := next(filter(None, matches), None)):
        raise HTTPException(
            403, "This token may only send events, and read and signal the runs that it sent."
        )
    run_id = found.groupdict().get("run_id")
    if run_id and not was_made_for(run_id, environment, name):  # the same if there is no such run
        raise HTTPException(404, "This token has sent no run with that id.")
