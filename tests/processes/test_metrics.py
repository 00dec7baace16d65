"""A node's metrics, summed over processes that come and go."""

from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from keylane.processes.metrics import ChildMetrics


@given(st.lists(st.tuples(st.integers(0, 2), st.none() | st.integers(0, 9))))
def test_a_count_keeps_what_ended_children_had_and_a_gauge_does_not(moves):
    metrics, living, total = ChildMetrics(), {}, 0
    for child, added in moves:
        if added is None:
            metrics.forget(child)
            living.pop(child, None)
        else:
            total, living[child] = total + added, living.get(child, 0) + added
            count = CounterMetricFamily("sold", "", living[child])
            metrics.update(child, [count, GaugeMetricFamily("held", "", living[child])])
        values = {s.name: s.value for family in metrics.collect() for s in family.samples}
        most = max(living.values(), default=0)
        assert (values.get("sold_total", 0), values.get("held", 0)) == (total, most)
