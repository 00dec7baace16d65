"""Waiting on a condition."""

import time


def wait_until(predicate, what="the condition", timeout=60):
    """The first truthy value of `predicate()`."""
    deadline = time.monotonic() + timeout
    pause = 0.01
    while not (value := predicate()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Waited {timeout} s for {what}; last saw {value!r}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.2)
    return value


def wait_until_blocking(db, what):
    """Until another connection waits for a lock that this one's transaction holds."""
    blocked = "select 1 from pg_locks where pg_backend_pid() = any (pg_blocking_pids(pid))"
    wait_until(lambda: db.execute(blocked).fetchall(), what)
