"""The crash matrix's destination: a process that counts what it receives, and holds runs up.

A case is named `row/step/point`. Until `release`, the request that matches it gets no answer.
"""

import json
import threading
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.provider import says

released = threading.Event()
held = set()
received = defaultdict(list)  # by case: [step, operation id]
applied = defaultdict(list)


def hold(case, step, point):
    if released.is_set() or case.split("/")[1:3] != [step, point]:
        return False
    held.add(case)
    return released.wait()


def result(case, step):
    return {"copy_file": {"path": case, "sha256": "5ha"}, "read_back": "5ha"}.get(step, case)


def act(case, step, operation, declared):
    if hold(case, step, "on the way"):
        return None  # lost with its sender
    call = [step, operation]
    received[case].append(call)
    hold(case, step, "during")  # so it takes effect after its sender has died
    if declared != "read_only" and not (declared == "idempotent" and call in applied[case]):
        applied[case].append(call)
    hold(case, step, "succeeded")
    return result(case, step)


def find(case, step, operation):
    return [result(case, step)] if [step, operation] in applied[case] else []


def completions(messages, **_):
    act(messages[-1]["content"].rpartition(": ")[2], "generate", None, "read_only")
    return says("Morning birds").body


def counts():
    return {"held": list(held), "received": dict(received), "applied": dict(applied)}


ACTIONS = {each.__name__: each for each in (hold, act, find, completions, counts)}
ACTIONS["release"] = released.set


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        arguments = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = json.dumps(ACTIONS[self.path.rpartition("/")[2]](**arguments))
        with suppress(ConnectionError):
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(answer.encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 1024


if __name__ == "__main__":
    server = Server(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
