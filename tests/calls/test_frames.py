"""Looking at other threads' code."""

import subprocess
import sys

COLLECTING = """
import gc, threading, time, weakref
from keylane.calls import frames

class Cycle:
    def __init__(self):
        self.own = self

def keep_calling():
    while True:
        (lambda: time.sleep(0.0001))()

for _ in range(8):
    threading.Thread(target=keep_calling, daemon=True).start()
for turn in range(300):
    weakref.finalize(Cycle(), threading.Thread(target=int).start)
    gc.set_threshold(gc.get_count()[0] + turn % 10 + 1)
    frames.current()
    gc.set_threshold(700)
    time.sleep(0.0002)
"""


def test_a_finalizer_that_starts_a_thread_does_not_freeze_the_process():
    subprocess.run([sys.executable, "-c", COLLECTING], check=True, timeout=30)
