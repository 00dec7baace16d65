"""How long each page of the dashboard takes to answer, with many runs stored.

PYTHONPATH=tests python -m benchmarks.pages [RUNS [BACKLOG]]

A few runs are real. The rest are loaded straight into the tables, each with a verdict and the
first row of a journal. BACKLOG of them are queued, on 10,000 keys.
"""

import json
import statistics
import sys
import time
from tempfile import TemporaryDirectory

from psycopg import ClientCursor
from support.services import provide_services
from support.shop import Shop, open_shop

from keylane import clock
from keylane.ids import first_id_at
from keylane.lanes.keys import lane_id
from keylane.store.database import connect

RUNS = 1_000_000
BACKLOG = 50_000
KEYS = 10_000
REQUESTS = 9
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
    insert into ended
    select run_id, 'ship', lane, '"order-' || k || '"', status, at, at, at + 1000
    from loaded join lanes using (k) where status <> 'queued'
    """,
    """
    insert into live (run_id, agent, lane, seq, key, state, created_at, due)
    select run_id, 'ship', lane, n, '"order-' || k || '"',
        case when n <= %(ended)s + %(keys)s then 'ready' else 'queued' end, at, at
    from loaded join lanes using (k) where status = 'queued'
    """,
    """
    insert into journal (run_id, body)
    select run_id, replace(
        (select body from journal where run_id = %(model)s order by n limit 1), %(model)s, run_id
    ) from loaded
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
    "vacuum analyze live, ended, verdicts, sessions",
    "analyze journal",
]


def real_runs(shop):
    runs = {
        "healthy_complete": shop.send("ship", "real"),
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
    values |= {"first": first, "apart": APART}
    values["lanes"] = [lane_id("ship", f"order-{k}") for k in range(1, KEYS + 1)]
    with connect(settings) as db:
        for statement in LOAD:
            ClientCursor(db).execute(statement, values)
    return first + runs // 2 * APART


def pages(runs, session_id, middle):
    return {
        "overview": "/",
        "inbox": "/inbox",
        "dead_letters": "/inbox/dead-letters",
        "runs": "/runs",
        "runs_halfway": f"/runs?cursor={first_id_at(middle)}",
        "runs_of_key": "/runs?key=order-77",
        "runs_of_rare_agent": "/runs?agent=refund",
        "runs_queued": "/runs?status=queued",
        "runs_running": "/runs?status=running",
        "runs_failed": "/runs?status=failed",
        "runs_none_match": "/runs?agent=support&status=cancelled",
        "run": f"/runs/{runs['uncertain_effect']}",
        "verdicts": "/verdicts",
        "verdicts_halfway": f"/verdicts?verdict=healthy_complete&cursor={middle}+0",
        "verdicts_alarms": "/verdicts?verdict=false_success",
        "verdicts_rare": "/verdicts?verdict=unverified",
        "lanes": "/lanes",
        "sessions": "/sessions",
        "session": f"/sessions/{session_id}",
        "deployments": "/deployments",
        "api": "/api/docs",
    }


def milliseconds(client, path):
    began = time.perf_counter()
    client.get(path).raise_for_status()
    return round((time.perf_counter() - began) * 1000, 1)


def main(runs=RUNS, backlog=BACKLOG):
    with (
        provide_services() as services,
        TemporaryDirectory() as folder,
        open_shop(services, folder) as shop,
    ):
        real = real_runs(shop)
        [session] = shop.get("/sessions")["items"]
        shop.node.kill()  # or its worker would start on the backlog
        middle = load(shop.system.settings, real["healthy_complete"], runs, backlog)
        api = Shop(shop.system, shop.system.start("api"))
        first = milliseconds(api.api, "/api/v1/agents")  # it loads the application
        times = {
            name: [milliseconds(api.api, path) for _ in range(REQUESTS)]
            for name, path in pages(real, session["session_id"], middle).items()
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


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
