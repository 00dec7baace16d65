"""The verdict rules and the fold, with no service."""

import json
import random
from datetime import timedelta

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.receipts import NOON, after_noon, case_receipts, case_verdicts, receipt

from keylane.health.evidence import Evidence, fold
from keylane.health.report import judge, report
from keylane.health.rules import acknowledged_by, verdict
from keylane.messages.reading import read_receipt

TICK = timedelta(microseconds=1)


def read(records):
    return [read_receipt(json.dumps(record).encode()) for record in records]


def stored(evidence):
    return msgspec.json.decode(msgspec.json.encode(evidence), type=Evidence)


def folded(records, batch=1, restore=True):
    evidence, receipts = Evidence(), read(records)
    for start in range(0, len(receipts), batch):
        fold(evidence, receipts[start : start + batch])
        evidence = stored(evidence) if restore else evidence
    return evidence


def judged(records, now=0, **options):
    return verdict(folded(records, **options), after_noon(now))


def jumbled(records, rng):
    records = records + rng.choices(records, k=len(records) // 2)
    rng.shuffle(records)
    return records


def running(at=0, **fields):
    return receipt("status", at, status="running", **fields)


def effect(at, name, state):
    return receipt("effect", at, operation_id=str(name), target="mail.send", state=state)


def wait(at, name="w1", state="open", **fields):
    fields = {"owner": "ana", "deadline": 9000, "resume_token": "t"} | fields
    return receipt("wait", at, wait_id=str(name), state=state, **fields)


def progress(at, value):
    return receipt("progress", at, milestone="rows", value=value)


def check(at, name, passed, method="deterministic"):
    return receipt("deliverable", at, check=name, passed=passed, method=method)


@pytest.mark.parametrize(("run_id", "expected"), case_verdicts().items())
def test_example_runs_in_any_order_and_with_duplicates(run_id, expected):
    records = [each for each in case_receipts() if each["run_id"] == run_id]
    rng = random.Random(run_id)
    assert judged(records).verdict == expected
    for _ in range(30):
        assert judged(jumbled(records, rng)) == judged(records)


# Few distinct values, so that ties and repeats are common.
moments = st.sampled_from([-700, -400, -299, -60, -10, 0])
names = st.sampled_from("ab")
deadlines = st.sampled_from([None, -50, 50, 500])
seconds = st.sampled_from([None, 30, 600])
any_receipt = st.one_of(
    st.builds(
        receipt,
        st.just("status"),
        moments,
        status=st.sampled_from(["queued", *["running"] * 5, "completed", "failed", "cancelled"]),
        behind=st.none() | names,
        deadline=deadlines,
        expects=st.none() | st.lists(names, max_size=2),
        stuck_after=seconds,
        heartbeat_timeout=seconds,
        unanswered=st.none() | st.lists(names, max_size=2),
        resolved_by=st.sampled_from([None, "", "a", "b"]),
        proven=st.booleans(),
    ),
    st.builds(receipt, st.just("heartbeat"), moments),
    st.builds(progress, moments, st.sampled_from([1, 1.0, "1", 2.5, "x"])),
    st.builds(
        wait,
        moments,
        names,
        st.sampled_from(["open", "closed"]),
        owner=st.none() | names,
        deadline=deadlines,
    ),
    st.builds(
        effect, moments, names, st.sampled_from(["none", "attempted", "verified", "unknown"])
    ),
    st.builds(check, moments, names, st.booleans(), st.sampled_from(["deterministic", "judged"])),
    st.builds(receipt, st.just("acknowledged"), moments, verdict=st.just("stuck"), by=names),
)
any_run = st.lists(any_receipt, min_size=1, max_size=10)


@settings(max_examples=300)
@given(any_run, st.integers(), st.integers(1, 4))
def test_evidence_is_independent_of_order_duplicates_and_batches(records, seed, batch):
    assert folded(jumbled(records, random.Random(seed)), batch) == folded(records, restore=False)


@settings(max_examples=300)
@given(any_run, st.floats(0, 1))
def test_time_alone_changes_nothing_before_the_moment_named(records, share):
    evidence, now = folded(records), NOON
    while True:
        finding = verdict(evidence, now)
        last = (finding.until or now + timedelta(days=999)) - TICK
        assert last >= now
        assert verdict(evidence, last) == verdict(evidence, now + (last - now) * share) == finding
        if finding.until is None:
            break
        now = finding.until


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ([effect(0, 1, "verified"), effect(0, 1, "unknown")], "uncertain_effect"),
        ([wait(-1), wait(-1, state="closed")], "stuck"),
        ([wait(-1), wait(-1, deadline=-1)], "stuck"),
        ([receipt("status", status=each) for each in ("completed", "failed")], "failed"),
        (
            [receipt("status", status="completed"), check(0, "a", True), check(0, "a", False)],
            "false_success",
        ),
        ([running(-20, stuck_after=10), running(-20, stuck_after=100)], "stuck"),
        ([running(-1, deadline=-1), running(-1, deadline=60)], "stuck"),
    ],
)
def test_at_equal_times_the_less_reassuring_receipt_stands(records, expected):
    assert judged(records).verdict == judged(records[::-1]).verdict == expected


def test_an_optional_field_holds_until_a_later_status_sets_it():
    first = running(-100, deadline=-50, stuck_after=20)
    assert judged([first, running(-10)]).reason.startswith("the run is past its deadline")
    assert judged([first, running(-10, deadline=60)]).verdict == "working"
    assert judged([first, running(-10, deadline=60)], now=11).verdict == "stuck"


def test_only_a_deterministic_check_proves_what_was_promised():
    records = [receipt("status", status="completed", expects=["a"]), check(0, "a", True, "judged")]
    assert judged(records, now=300).verdict == "unverified"
    assert judged(records, now=301).verdict == "unverified"
    assert judged(records[:1], now=301).verdict == "false_success"
    assert judged([*records, check(1, "a", False, "judged")], now=301).verdict == "uncertain"
    assert judged([*records, check(400, "a", True)], now=401).verdict == "healthy_complete"


def test_the_reason_names_the_wait_and_what_it_lacks():
    finding = judged([running(-900), wait(-800, "quarantine", deadline=None)])
    assert (finding.verdict, finding.reason) == ("stuck", "wait quarantine has no deadline")


@pytest.mark.parametrize(("distinct", "expected"), [(1, "stuck"), (256, "stuck"), (257, "working")])
def test_a_loop_is_seen_while_it_fits_in_the_pairs_remembered(distinct, expected):
    history = [progress(-3000 + n, f"old-{n}") for n in range(400)]
    loop = [progress(-1000 + n, n % distinct) for n in range(1000)]
    options = {"now": 250 if expected == "stuck" else 0, "restore": False}
    assert judged(history + loop, **options).verdict == expected
    assert judged(history + loop + history, **options).verdict == expected


@pytest.mark.parametrize("seed", range(8))
def test_bounded_progress_is_independent_of_order(seed):
    rng = random.Random(seed)
    values = [value for value in range(600) for _ in range(rng.randint(1, 4))]
    records = [progress(-rng.randrange(2000), value) for value in values]
    in_order = folded(sorted(records, key=lambda each: each["at"]), restore=False)
    assert folded(jumbled(records, rng), batch=seed * 50 + 1, restore=False) == in_order
    assert len(in_order.pairs.times) <= 256


def test_an_unknown_effect_is_found_among_ten_thousand():
    settled = [
        effect(-20_000 + n + step / 2, n, state)
        for n in range(10_000)
        for step, state in enumerate(["attempted", "verified"])
    ]
    lost = effect(-19_990.2, "lost", "unknown")
    evidence = folded(jumbled([running(), *settled], random.Random(1)), batch=1000)
    assert verdict(evidence, after_noon(301)).verdict == "stuck"
    assert "effect lost (mail.send)" in verdict(fold(evidence, read([lost])), NOON).reason
    fold(evidence, read(effect(n / 1000, f"new-{n}", "verified") for n in range(15_000)))
    assert verdict(stored(evidence), NOON).verdict == "uncertain_effect"
    fold(evidence, read([effect(1, "lost", "none"), lost]))
    assert verdict(evidence, NOON).verdict == "working"


@pytest.mark.parametrize("last", [0, 5000, 9999])
def test_the_last_of_ten_thousand_open_matters_decides(last):
    others = [n for n in range(10_000) if n != last]
    effects = [effect(-900, n, "unknown") for n in range(10_000)]
    effects += [effect(-800, n, "verified") for n in others]
    assert judged(effects, batch=5000).verdict == "uncertain_effect"
    waits = [wait(-900, n) for n in range(10_000)] + [wait(-800, n, "closed") for n in others]
    evidence = folded(waits, batch=5000)
    assert verdict(evidence, NOON).verdict == "waiting"
    assert verdict(fold(evidence, read([wait(-700, last, "closed")])), NOON).verdict == "stuck"


def test_the_largest_evidence_fits_in_a_kafka_record():
    long = "😀" * 300
    records = [running(expects=[f"{n}" for n in range(2000)])]
    records += [progress(n / 7, f"{n}{long[:50]}") for n in range(300)]
    for n in range(13_000):
        text = long if n > 12_980 else "x"
        records.append(
            effect(n + 0.1, f"{n}{text}", "unknown") | {"target": text, "evidence": text}
        )
        records.append(wait(n + 0.1, f"{n}{text}", owner=text, resume_token=text))
        if n > 11_000:
            records += [check(n, f"{n}{text}", False, how) for how in ("deterministic", "judged")]
    evidence = folded(records, batch=4000, restore=False)
    finding = verdict(evidence, NOON)
    assert len(msgspec.json.encode(evidence)) < 950_000
    assert len(msgspec.json.encode(report("w", "r", evidence, finding, NOON, None))) < 40_000
    fold(
        evidence,
        read(
            each | {"state": "none", "at": after_noon(20_000).isoformat()}
            for each in records
            if each["kind"] == "effect"
        ),
    )
    assert verdict(evidence, NOON).verdict == "uncertain_effect", "some were not tracked"


def test_an_acknowledgement_covers_only_the_verdict_that_was_seen():
    def by(*records, now=0):
        evidence = folded([running(-1000), *records])
        return acknowledged_by(evidence, verdict(evidence, after_noon(now)))

    def seen(at, name="stuck"):
        return receipt("acknowledged", at, verdict=name, by="ana")

    assert by(seen(-100), receipt("heartbeat", -5)) == "ana"
    assert by(seen(-900)) is None, "it was not stuck then"
    assert by(seen(-100, "false_success")) is None
    assert by(seen(-100), progress(-50, 1), now=500) is None, "stuck anew"
    unknown = [effect(-200, 1, "unknown"), seen(-100, "uncertain_effect")]
    assert by(*unknown) == "ana"
    assert by(*unknown, effect(-50, 2, "unknown")) is None
    assert judge(read([seen(0)]), NOON) == []


def test_a_verdict_shows_the_latest_receipt_of_each_kind():
    records = [running(-99), receipt("heartbeat", -1), progress(-9, 1), progress(-8, 2)]
    records += [wait(-7), wait(-6, "w2", "closed"), check(-3, "a", True), check(-2, "b", False)]
    records += [effect(-50 + n, n, "attempted") for n in range(20)] + [effect(-4, "z", "none")]
    [record] = judge(read(records[::-1]), NOON)
    seen = record.evidence
    assert seen.heartbeat_at == after_noon(-1)
    assert (seen.progress.value, seen.progress.at) == (2, after_noon(-8))
    assert (seen.wait.wait_id, seen.wait.state, seen.wait.at) == ("w2", "closed", after_noon(-6))
    assert (seen.effect.operation_id, seen.effect.state) == ("z", "none")
    assert (seen.deliverable.check, seen.deliverable.passed) == ("b", False)


def no_worker(at, state="open"):
    return receipt("wait", at, wait_id="worker", state=state, owner="keylane")


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ([running()], "stuck"),
        ([receipt("status", 0, status="queued")], "stuck"),  # its start is still in the outbox
        ([running(), wait(1)], "stuck"),
        ([running(), effect(1, "a", "verified")], "stuck"),
        ([running(), effect(1, "a", "attempted")], "uncertain_effect"),
        ([running(), no_worker(2, "closed"), effect(6, "a", "none")], "stuck"),
        ([running(), receipt("heartbeat", 6)], "working"),
        ([running(), wait(1), no_worker(6, "closed")], "waiting"),
        ([running(), receipt("status", 1, status="completed")], "unverified"),
    ],
)
def test_a_run_has_no_worker_until_it_is_heard_from(records, expected):
    for seed in range(5):
        found = judged(jumbled([*records, no_worker(5)], random.Random(seed)), 10)
        assert found.verdict == expected
        assert ("no worker is alive" in found.reason) == (expected in ("stuck", "uncertain_effect"))


def test_the_reports_of_workers_are_no_sign_of_life_and_no_wait():
    records = [running(), no_worker(5), no_worker(299, "closed")]
    assert judged(records, 301).reason == "the run is silent"


def test_losing_its_worker_ends_the_acknowledgement_of_a_stuck_run():
    seen = receipt("acknowledged", 400, verdict="stuck", by="ana")
    for lost_at, by in ((399, "ana"), (401, None)):
        evidence = folded([running(), seen, no_worker(lost_at)])
        assert acknowledged_by(evidence, verdict(evidence, after_noon(500))) == by


def ended(status, at=0, **fields):
    return receipt("status", at, status=status, **fields)


FALSE = [ended("completed"), check(0, "a", False)]


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ([ended("failed"), ended("failed", 5, resolved_by="b")], ("failed", "b")),
        ([ended("failed", resolved_by="b"), check(0, "a", True)], ("uncertain", "b")),
        ([ended("failed", resolved_by="b"), ended("failed", 5, resolved_by="")], ("failed", None)),
        ([ended("failed", resolved_by="b"), effect(0, 1, "unknown")], ("uncertain_effect", None)),
        (
            [ended("failed", resolved_by="b"), effect(0, 1, "unknown"), effect(9, 1, "none")],
            ("failed", "b"),
        ),
        ([*FALSE, ended("completed", 5, resolved_by="b")], ("false_success", None)),
        ([*FALSE, ended("completed", 5, resolved_by="b", proven=True)], ("false_success", "b")),
        ([ended("completed", resolved_by="b", proven=True)], ("unverified", None)),
        ([ended("completed", expects=["a"], unanswered=["a"])], ("unverified", None)),
        ([ended("completed", unanswered=["b"]), check(0, "a", True)], ("unverified", None)),
        ([ended("completed", expects=["a", "b"], unanswered=["a"])], ("false_success", None)),
    ],
)
def test_resolutions_and_unanswered_checks_in_any_order(records, expected):
    for seed in range(10):
        found = judged(jumbled(records, random.Random(seed)), 9000)
        assert (found.verdict, found.resolved_by) == expected


def test_a_retry_is_advised_only_for_a_failed_run_whose_every_doubt_it_settles():
    def action(status, *remedies):
        doubts = [effect(0, n, "unknown") | {"remedy": it} for n, it in enumerate(remedies)]
        return judged([ended(status), *doubts]).action

    assert "idempotency key" in action("failed", "retry", "retry")
    assert "reconciles first" in action("failed", "retry", "reconcile_first")
    for found in (action("failed", "retry", None), action("cancelled", "retry")):
        assert found == "reconcile; do not retry"


def test_a_restart_takes_back_only_the_ends_before_it():
    restart = running(-10, restarted_at=after_noon(-10).isoformat())
    records = [running(-900), ended("failed", -800), restart]
    for seed in range(20):
        rng = random.Random(seed)
        assert judged(jumbled(records, rng)).verdict == "working"
        assert judged(jumbled([*records, ended("completed", -5)], rng)).verdict == "unverified"


def test_a_run_whose_work_goes_on_in_another_is_listed_apart_unless_an_effect_is_in_doubt():
    records = [
        running(expects=["reply"]),
        receipt("status", 1, status="cancelled", continued_in="b"),
    ]
    [found] = judge(read(records), after_noon(9000))
    assert (found.verdict, found.listed_as, found.continued_in) == ("cancelled", "continued", "b")
    [doubted] = judge(read([*records, effect(0.5, "pay", "unknown")]), after_noon(9000))
    assert (doubted.listed_as, doubted.continued_in) == ("uncertain_effect", None)


def test_a_queued_run_is_stuck_only_while_it_is_reported_as_overdue():
    queued, late = receipt("status", 0, status="queued"), "nothing holds it"
    overdue = receipt("status", 400, status="queued", overdue=late)
    for then, expected in [
        ([], ("stuck", late)),
        ([receipt("status", 401, status="queued", overdue="")], ("queued", "not started yet")),
        ([running(399)], ("working", "the run is making progress")),
    ]:
        for seed in range(5):
            found = judged(jumbled([queued, overdue, *then], random.Random(seed)), 402)
            assert (found.verdict, found.reason) == expected
