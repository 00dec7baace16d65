"""S3 over loopback: moto, and a server that gives one fixed answer, as S3 words its errors."""

import os
import threading
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from moto.server import ThreadedMotoServer


def s3_variables(endpoint, url="s3://runs/kept"):
    """Explicit keys, and every address that the client could ask is this one. None removes."""
    theirs = [n for n in os.environ if n.startswith("AWS_") or n.lower().endswith("_proxy")]
    return dict.fromkeys(theirs) | {
        "KEYLANE_ARTIFACTS": url,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_METADATA_ENDPOINT": endpoint,
    }


@contextmanager
def moto(port=0, bucket="runs"):
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    try:
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(urllib.request.Request(f"{endpoint}/{bucket}", method="PUT")).close()
        yield endpoint
    finally:
        server.stop()


@contextmanager
def answering(status, code, *, only_to_writes=False, tls=None):
    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            number, text = status, f"<Error><Code>{code}</Code><Message>No.</Message></Error>"
            if only_to_writes and self.command == "GET":
                number, text = 200, "<ListBucketResult></ListBucketResult>"
            body = f'<?xml version="1.0" encoding="UTF-8"?>\n{text}'.encode()
            self.send_response(number)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_GET = do_HEAD = do_PUT = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
