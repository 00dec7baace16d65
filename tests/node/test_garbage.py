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
