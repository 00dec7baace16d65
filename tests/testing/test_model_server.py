"""The server behind a sandbox's scripted model."""

import threading

from support.waiting import wait_until

from keylane.testing.model import serve, stop


def test_it_can_be_stopped_by_a_collection_that_interrupts_the_threading_module():
    server, stopped = serve(lambda messages: "hello"), threading.Event()

    def collect():
        with threading._active_limbo_lock:  # as within `threading.enumerate`
            stop(server)
        stopped.set()

    threading.Thread(target=collect, daemon=True).start()

    assert stopped.wait(10)
    wait_until(lambda: server.fileno() == -1, what="its socket to close")
