"""Lets Apicurio's converter register its schemas in a registry that has Confluent's API."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from keylane.local.ports import LOOPBACK


def register(registry, subject, schema):
    number = registry.register(subject, schema)
    version = registry.subjects[subject].index(number) + 1
    return {"id": subject, "version": str(version), "globalId": number, "contentId": number}


@contextmanager
def apicurio_api(registry):
    """The URL of the one route that the converter calls: create an artifact."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            schema = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            subject = self.headers["X-Registry-ArtifactId"]
            answer = json.dumps(register(registry, subject, schema)).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((LOOPBACK, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://{LOOPBACK}:{server.server_port}/apis/registry/v2"
        server.shutdown()
