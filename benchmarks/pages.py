"""How long each page of the dashboard takes to answer, with many runs stored.

PYTHONPATH=tests python -m benchmarks.pages [RUNS [BACKLOG]]

A few runs are real. The rest are loaded straight into the tables, each with a verdict and the
first row of a journal, with an event id. BACKLOG of them are queued, on 10,000 keys, and one in 50
is an unresolved failure. There are also 100,000 dead letters. It fails if a median is over 200 ms.
"""

import json
import statistics
import sys
import time
from tempfile import TemporaryDirectory
from urllib.parse import quote

from psycopg import ClientCursor
from support.services import provide_services
from support.shop import Shop, open_shop
from support.waiting import wait_until

from keylane import clock
from keylane.ids import first_id_at
from keylane.lanes.keys import event_id_digest, lane_id
from keylane.operations.events import Sender
from keylane.store.database import connect

RUNS = 1_000_000
BACKLOG = 50_000
KEYS = 10_000
LETTERS = 100_000
REQUESTS = 9
MOST_MS = 200
EVENT_ID = "event-77"
APART = clock.SECOND  # between one loaded run and the next

LOAD = [
    """
    create temporary table lanes as
    select * from unnest(%(lanes)s::text[]) with ordinality l(lane, k)
    """,
    """
    create temporary view loaded as
    select n, at, lpad(to_hex(at), 14, '0') || left(md5(n::text), 18) as run_id,
        n %% %(keys)s + 1 as k,
        case when n > %(ended)s then 'queued' when n %% 50 = 0 then 'failed'
            when n %% 50 < 6 then 'cancelled' else 'completed' end as status,
        case when n > %(ended)s then 'queued' when n %% 50 = 0 then 'failed'
            when n %% 50 < 6 then 'cancelled' when n %% 1000 = 7 then 'false_success'
            else 'healthy_complete' end as verdict
    from generate_series(1, %(runs)s) n, lateral (select %(first)s + n::bigint * %(apart)s as at) t
    """,
    """
    insert into ended (
        run_id, agent, lane, key, status, created_at, started_at, ended_at, error, cause, deployment
    )
    select run_id, 'ship', lane, '"order-' || k || '"', status, at, at, at + 1000, error,
        cause_of(error), (select deployment from ended where run_id = %(model)s)
    from loaded join lanes using (k), lateral (
        select case when status = 'failed' then '"the carrier refused order-' || k || '"' end
    ) e(error)
    where status <> 'queued'
    """,
    """
    insert into live (run_id, agent, lane, seq, key, state, created_at, due)
    select run_id, 'ship', lane, n, '"order-' || k || '"',
        case when n <= %(ended)s + %(keys)s then 'ready' else 'queued' end, at, at
    from loaded join lanes using (k) where status = 'queued'
    """,
    """
    insert into journal (run_id, body)
    select run_id, replace(replace(
        (select body from journal where run_id = %(model)s order by n limit 1), %(model)s, run_id
    ), %(digest)s, md5(run_id)) from loaded
    """,
    """
    insert into verdicts
    select run_id || ' ship', verdict, false, at, 0, replace(replace(
        (select body from verdicts where id = %(model)s || ' ship'), %(model)s, run_id
    ), 'healthy_complete', verdict) from loaded
    """,
    "delete from verdict_counts",
    "insert into verdict_counts select verdict, acknowledged, count(*) from verdicts group by 1, 2",
    """
    insert into sessions (session_id, agent, key, runs, opened_by, created_at, active_at)
    select md5(lane), 'support', '"order-' || k || '"', 1, '', %(first)s, %(first)s from lanes
    """,
    "vacuum analyze live, ended, verdicts, sessions, letters",
    "analyze journal",
]


def real_runs(shop):
    sender = Sender(shop.system.settings)
    runs = {
        "healthy_complete": sender.send("ship", b'{"order": "real"}', EVENT_ID),
        "waiting": shop.send("refund", "real"),
        "stuck": shop.send("sync", "real"),
        "uncertain_effect": shop.send("charge", "real"),
        "unverified": shop.send("support", "real"),
    }
    shop.quarantine("real")
    for verdict, run_id in runs.items():
        shop.verdict(run_id, verdict)
    return runs


def load(settings, model, runs, backlog):
    """Returns the time of the run in the middle."""
    first = clock.now() - runs * APART
    values = {"runs": runs, "ended": runs - backlog, "keys": KEYS, "model": model}
    values |= {"first": first, "apart": APART, "digest": event_id_digest(EVENT_ID.encode())}
    values["lanes"] = [lane_id("ship", f"order-{k}") for k in range(1, KEYS + 1)]
    with connect(settings) as db:
        for statement in LOAD:
            ClientCursor(db).execute(statement, values)
    return first + runs // 2 * APART


def load_letters(system, items):
    def headers(event):
        origin = {"topic": "orders", "partition": "0", "offset": str(event["order"])}
        why = {"role": "router", "agent": "ship", "reason": "the connector's `when` failed"}
        return {f"keylane-{name}": value for name, value in (origin | why).items()}

    events = ({"order": n, "note": "x" * 200} for n in range(items))
    system.produce("dead-letters", events, lambda event: f"order-{event['order']}", headers)


def pages(api, runs, middle):
    [session], [letter] = (
        api.get(path, limit=1)["items"] for path in ("/sessions", "/dead-letters")
    )
    [loaded] = api.get("/runs", cursor=first_id_at(middle), limit=1)["items"]
    [failures] = api.get("/failures", agent="ship")["items"]
    session_id, run_id = session["session_id"], loaded["run_id"]
    found = {"key": "order-77", "id": run_id, "short_id": run_id[-10:], "event_id": EVENT_ID}
    assert all(api.get("/search", text=text)["runs"]["items"] for text in found.values())
    return {
        "overview": "/",
        "inbox": "/inbox",
        "dead_letters": "/dead-letters",
        "dead_letters_of_agent": "/dead-letters?agent=ship",
        "dead_letter": f"/dead-letters/{letter['letter_id']}",
        **{f"search_by_{name}": f"/search?text={text}" for name, text in found.items()},
        "search_none_match": "/search?text=0123456789",
        "runs": "/runs",
        "runs_halfway": f"/runs?cursor={first_id_at(middle)}",
        "runs_of_key": "/runs?key=order-77",
        "runs_of_rare_agent": "/runs?agent=refund",
        "runs_queued": "/runs?status=queued",
        "runs_running": "/runs?status=running",
        "runs_failed": "/runs?status=failed",
        "runs_none_match": "/runs?agent=support&status=cancelled",
        "runs_of_common_agent": "/runs?agent=ship",
        "runs_of_error": "/runs?error=carrier",
        "runs_of_rare_error": "/runs?error=nowhere",
        "runs_of_cause": f"/runs?agent=ship&cause={quote(failures['cause'])}&unresolved=true",
        "runs_of_deployment": f"/runs?deployment={loaded['deployment'][:12]}",
        "runs_of_a_day": "/runs?since=5d&until=4d",
        "runs_unresolved": "/runs?unresolved=true",
        "runs_of_all": "/runs?agent=ship&status=failed&error=order-1&since=9d&unresolved=true",
        "run": f"/runs/{runs['uncertain_effect']}",
        "verdicts": "/verdicts",
        "verdicts_halfway": f"/verdicts?verdict=healthy_complete&cursor={middle}+0",
        "verdicts_alarms": "/verdicts?verdict=false_success",
        "verdicts_rare": "/verdicts?verdict=unverified",
        "verdicts_to_acknowledge": "/verdicts/acknowledge?verdict=failed",
        "lanes": "/lanes",
        "sessions": "/sessions",
        "session": f"/sessions/{session_id}",
        "deployments": "/deployments",
        "erase": "/erase",
        "api": "/api/docs",
    }


def milliseconds(client, path):
    began = time.perf_counter()
    client.get(path, follow_redirects=True).raise_for_status()
    return round((time.perf_counter() - began) * 1000, 1)


def main(runs=RUNS, backlog=BACKLOG):
    with (
        provide_services() as services,
        TemporaryDirectory() as folder,
        open_shop(services, folder) as shop,
    ):
        real = real_runs(shop)
        load_letters(shop.system, LETTERS)
        wait_until(lambda: shop.get("/dead-letters")["total"] == LETTERS, timeout=600)
        shop.node.kill()  # or its worker would start on the backlog
        middle = load(shop.system.settings, real["healthy_complete"], runs, backlog)
        api = Shop(shop.system, shop.system.start("api"))
        first = milliseconds(api.api, "/api/v1/agents")  # it loads the application
        times = {
            name: [milliseconds(api.api, path) for _ in range(REQUESTS)]
            for name, path in pages(api, real, middle).items()
        }
        stored = sum(api.get("/verdicts/counts").values())
    medians = {name: statistics.median(each) for name, each in times.items()}
    report = {
        "runs": stored,
        "backlog": backlog,
        "first_request_ms": first,
        "slowest_median_ms": max(medians.values()),
        "median_ms": medians,
        "max_ms": {name: max(each) for name, each in times.items()},
    }
    print(json.dumps(report))
    if slow := [name for name, median in medians.items() if median > MOST_MS]:
        sys.exit(f"Over {MOST_MS} ms: {', '.join(slow)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
