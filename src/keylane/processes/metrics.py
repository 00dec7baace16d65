"""Metrics over a node's processes, users' own too: the sum of counts, and the most of gauges."""

from collections.abc import Iterable
from copy import copy
from typing import Any

import structlog
from prometheus_client import REGISTRY, Metric

_CUMULATIVE = ("counter", "histogram", "summary")
_SHARED_OUT = ("process_resident_memory_bytes", "process_virtual_memory_bytes", "process_open_fds")

log = structlog.get_logger()


def own_metrics() -> list[Metric]:
    families: list[Metric] = []
    try:
        families.extend(REGISTRY.collect())
    except Exception as error:  # the project's come after Keylane's
        log.warning("a collector of metrics raised", error=type(error).__name__)
    return families


def merged(*sources: Iterable[Metric]) -> list[Metric]:
    families: dict[str, Metric] = {}
    samples: dict[str, dict[Any, Any]] = {}
    for family in (family for source in sources for family in source):
        families.setdefault(family.name, copy(family))
        known = samples.setdefault(family.name, {})
        for sample in family.samples:
            key = sample.name, frozenset(sample.labels.items())
            if key not in known:
                known[key] = sample
            elif family.type in _CUMULATIVE or family.name in _SHARED_OUT:
                known[key] = sample._replace(value=sample.value + known[key].value)
            elif family.name != "process_start_time_seconds":
                known[key] = sample._replace(value=max(sample.value, known[key].value))
    for name, family in families.items():
        family.samples = list(samples[name].values())
    return list(families.values())


class ChildMetrics:
    """What a process's children have last reported. A count never falls when one of them ends."""

    def __init__(self) -> None:
        self._state: tuple[dict[object, list[Metric]], list[Metric]] = {}, []

    def update(self, child: object, families: list[Metric]) -> None:
        self._state[0][child] = families

    def forget(self, child: object) -> None:
        living, ended = dict(self._state[0]), self._state[1]
        counts = (family for family in living.pop(child, ()) if family.type in _CUMULATIVE)
        self._state = living, merged(ended, counts)

    def collect(self) -> list[Metric]:
        """With this process's own."""
        living, ended = self._state
        return merged(own_metrics(), ended, *list(living.values()))
