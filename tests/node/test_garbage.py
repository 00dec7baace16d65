"""A process's memory is not held by garbage, however few objects that is."""

import subprocess
import sys

PROGRAM = """
import weakref
from keylane.garbage import Collector

class Run:
    pass

collector, dead = Collector(), []
for _ in range(2000):
    run = Run()
    run.itself = run
    dead.append(weakref.ref(run))
del run
before = sum(bool(each()) for each in dead)
collector.collect_if_due()
print(before, sum(bool(each()) for each in dead))
"""


def test_cycles_are_collected_before_pythons_own_trigger():
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True)
    assert printed.split() == ["2000", "0"]


TRIMMING = """
import psutil
from keylane import garbage

garbage.TRIM_SECONDS = 0
blocks = [b"x" * 50_000 for _ in range(2000)]
del blocks[:-1]  # the last one keeps the heap from shrinking
before = psutil.Process().memory_info().rss
garbage.Collector().collect_if_due()
print((before - psutil.Process().memory_info().rss) >> 20)
"""


def test_memory_that_was_freed_goes_back_to_the_system():
    assert int(subprocess.check_output([sys.executable, "-c", TRIMMING], text=True)) > 80
