"""A table against a plain dictionary, with so little memory that most rows are on disk."""

from collections import Counter

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import Gauge

from keylane.streams import spill
from keylane.streams.rows import RowStore
from keylane.streams.table import ChangelogTable


class Note(msgspec.Struct):
    text: str


KEYS = ["", "a", "a\0b", "a\0c", "é", "\ud800", '"', *map(str, range(5))]
LABELS = ["", "red", "blue"]
keys = st.sampled_from(KEYS)
notes = st.sampled_from([*LABELS, 'é\0"\\\U0001f600']).map(Note)
change = st.tuples(keys, st.none() | notes, st.none() | st.integers(0, 5))
transaction = st.tuples(st.lists(change, max_size=8), st.sampled_from(["commit", "abort", "move"]))


def label(note):
    return note.text if note.text in LABELS else None


def restored(changelog, limit):
    rows = RowStore(limit)
    for start in range(0, len(changelog), 3):
        rows.replay(dict(changelog[start : start + 3]))
    rows.replayed()
    return rows


@settings(max_examples=150)
@given(st.lists(transaction, max_size=12), st.sampled_from([1, 1400, 3000, 10**6]))
def test_a_table_equals_its_committed_changes(transactions, limit):
    gauge = Gauge("rows", "RowStore.", ["label"], registry=None)
    rows, model, changelog = RowStore(limit), {}, []
    table = ChangelogTable(rows, Note, label, gauge)
    for changes, ending in transactions:
        changed = dict(model)
        for key, note, due in changes:
            if note is None:
                table.delete(key)
                changed.pop(key, None)
            else:
                table.put(key, note, due)
                changed[key] = note, due
            assert table.get(key) == note
        writes = [(key, value) for key, value, _ in table.changes()]
        assert len(writes) == sum(model.get(key) != changed.get(key) for key in KEYS)
        if ending == "abort":
            table.roll_back()
        else:
            table.commit()
            model, changelog = changed, changelog + writes
        if ending == "move":
            table.close()
            rows = restored(changelog, limit)
            table = ChangelogTable(rows, Note, label, gauge)

        assert rows.next_due() == min((d for _, d in model.values() if d is not None), default=None)
        counts = Counter(label(note) for note, _ in model.values())
        shown = {sample.labels["label"]: sample.value for sample in gauge.collect()[0].samples}
        assert +Counter(shown) == Counter({name: n for name, n in counts.items() if name})

    woken = []
    while due := table.due(3, limit=2):
        woken += due
        for key in due:
            table.put(key, table.get(key))
        table.changes()
        table.commit()
    assert sorted(woken) == sorted(k for k, (_, d) in model.items() if d is not None and d <= 3)
    assert [table.get(key) for key in KEYS] == [model.get(key, [None])[0] for key in KEYS]


def test_an_abort_undoes_a_change_made_in_place_and_keeps_the_timer():
    table = ChangelogTable(RowStore(10**6), Note)
    table.put("a", Note("old"), due=1)
    table.changes()
    table.commit()
    assert table.due(1, limit=10) == ["a"]
    table.get("a").text = "new"
    table.roll_back()
    assert (table.get("a"), table.due(1, limit=10)) == (Note("old"), ["a"])


def test_rows_are_still_found_after_the_filter_has_been_rebuilt(monkeypatch):
    monkeypatch.setattr(spill, "_FILTER_KEYS", 50)
    monkeypatch.setattr(spill, "_FILTER_BITS", 2000)
    disk = spill.Spill(cache_bytes=2**20)
    rows = {b"%d" % number: b'[1,null,"",%d]' % number for number in range(1000)}
    for key, value in rows.items():
        disk.add({key: value})
    assert disk.take([b"absent", *rows]) == rows
    assert disk.take(rows) == {}
