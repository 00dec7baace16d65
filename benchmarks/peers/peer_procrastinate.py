"""Procrastinate: one job per event, with lock=key."""

import json
import os
import sys

import support
import workload

PACKAGES = ["procrastinate==3.10.0", "psycopg[binary]==3.3.11", "uvloop==0.24.0"]
DURABLE_STEPS = False
SETTINGS = {
    "spread": {"workers": 2, "concurrency": 4, "batch": 100},
    "hot": {"workers": 1, "concurrency": 1, "batch": 100},
    "latency": {"workers": 1, "concurrency": 1, "batch": 1},
}

# Left alone, PostgreSQL plans the fetch query while the job table is nearly empty and keeps
# that plan under a backlog, where it manages a few jobs a second. These keep it on the indexes.
PLANNER = {"enable_sort": "off", "enable_seqscan": "off", "enable_bitmapscan": "off"}


def application(connector):
    import procrastinate

    app = procrastinate.App(connector=connector)

    @app.task(name="handle")
    async def handle(**event):
        workload.record(event, workload.now())

    return app, handle


async def worker(settings):
    import procrastinate

    app, _ = application(procrastinate.PsycopgConnector(conninfo=os.environ["PEERBENCH_DATABASE"]))
    async with app.open_async():
        await app.run_worker_async(
            concurrency=settings["concurrency"], fetch_job_polling_interval=0.05
        )


def start(bench, spec):
    import procrastinate

    settings = SETTINGS[spec.name]
    url, version = support.postgres(bench, **PLANNER)
    app, handle = application(procrastinate.SyncPsycopgConnector(conninfo=url, min_size=1))
    bench.enter_context(app.open())
    app.schema_manager.apply_schema()
    for _ in range(settings["workers"]):
        bench.spawn(
            [sys.executable, __file__, json.dumps(settings)], env={"PEERBENCH_DATABASE": url}
        )
    query = "SELECT count(*) AS n FROM procrastinate_workers"
    bench.wait_for(
        "workers", lambda: app.connector.execute_query_one(query)["n"] == settings["workers"]
    )

    def job(key, seq):
        event = workload.event(key, seq)
        return handle.configure(lock=key).make_new_job(**event)

    def send(pairs):
        for i in range(0, len(pairs), settings["batch"]):
            app.job_manager.batch_defer_jobs(
                [job(*pair) for pair in pairs[i : i + settings["batch"]]]
            )

    return send, {**settings, **PLANNER, "postgresql": version}


if __name__ == "__main__":
    import uvloop

    uvloop.run(worker(json.loads(sys.argv[1])))
