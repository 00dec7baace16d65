"""The concurrent model, with caps, rate limits and turns that change at every deploy."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from store.model import Model
from store.model_rules import ALWAYS
from store.test_model import ROUNDS, SEEDS

from keylane.journal.changes import as_text
from keylane.store.database import open_connection, scalar
from keylane.store.flows import tidy_flows
from keylane.store.migrate import migrate
from keylane.store.sql import SQL

SPAN = 100_000  # microseconds

# Notes each start, with the limits of the deployment that made it.
AUDIT = """
    create table model_terms (agent text collate "C" primary key, cap integer, since bigint);
    create table model_starts (agent text, tenant text, at bigint, terms jsonb);
    create function model_start() returns trigger language plpgsql as $$
    begin
        insert into model_starts select new.agent, coalesce(new.tenant, ''), new.started_at, terms
        from deployed_agents where deployment = new.deployment and agent = new.agent;
        return null;
    end $$;
    create trigger model_start after update on live for each row
    when (old.started_at is null and new.started_at is not null) execute function model_start();
"""
WINDOWS = f"""
    select * from (
        select agent, tenant, at, (terms -> '{{rate}}' -> 'most')::integer as most, count(*) over (
            partition by {{whose}} order by at range {SPAN - 1} preceding
        ) as starts
        from model_starts
    ) windows
"""
RATES = [
    WINDOWS.format(rate="rate", whose="agent"),
    WINDOWS.format(rate="tenant_rate", whose="agent, tenant"),
]
SLOTS_OF_TENANT = """(
    select count(*) from live
    where agent = l.agent and tenant is not distinct from l.tenant and state = 'running'
)"""


class Turns(Model):
    """`a` always has rate limits. `b` gains and loses all of its fields."""

    always = ALWAYS | {
        "no window has more starts than the agent's limit": f"{RATES[0]} where starts > most",
        "no window has more starts than the tenant's limit": f"{RATES[1]} where starts > most",
        "a tenant has no more runs than its cap": """
            select agent, tenant, count(*), cap from live
            join model_terms using (agent) join model_claims c using (run_id)
            where state = 'running' group by agent, tenant, cap, since
            having count(*) > cap and max(c.at) > since
        """,
        "a ready run's tenant is in line, or is known to be held back": f"""
            select run_id from live l join flows f on f.flow = l.agent
            left join turns t using (turn)
            where state = 'ready' and not exists (select from stale_turns where turn = l.turn)
                and (t.since <= l.due or t.free_at > 0 and l.started_at is null
                    or {SLOTS_OF_TENANT} >= (f.terms -> 'cap')::integer) is not true
        """,
        "no tenant is more than a round ahead": """
            select turn from turns t join flows f using (flow) where t.round > f.round + 1
        """,
    }
    at_rest = {  # noqa: RUF012
        "no slot is unused while a tenant under its cap has a ready run": f"""
            select run_id from live l join model_caps using (agent) join model_terms using (agent)
            where state = 'ready' and ({SLOTS_OF_TENANT} >= cap) is not true
                and slots > (select count(*) from live where agent = l.agent and state = 'running')
        """
    }

    def agent(self, rng, name):
        terms = rng.choice([{}, {"cap": 1}, {"cap": 2}])
        if name == "a":
            for rate, most in ("rate", rng.randint(2, 4)), ("tenant_rate", rng.randint(1, 2)):
                terms[rate] = {"most": most, "span": SPAN}
        elif rng.random() < 0.3:
            terms = None
        return super().agent(rng, name) | {"terms": terms}

    def event(self, rng, agent, lane):
        tenant = rng.choice([None, '"x"', '"x"', '"x"', '"y"', '"z"'])
        return {"tenant": tenant, "priority": rng.choice([0, 0, 1, -1])}

    def deployed(self, db, agents):
        super().deployed(db, agents)
        db.execute(SQL["open_flows"])
        db.execute("delete from model_terms")
        db.execute(
            "insert into model_terms select agent, (terms -> 'cap')::integer, now_us() "
            "from json_to_recordset(%s) a(agent text, terms jsonb)",
            [as_text(agents)],
        )

    def run(self, rounds):
        self._tidying, done = threading.Lock(), threading.Event()
        with open_connection(self.settings) as db, ThreadPoolExecutor(1) as thread:
            db.execute(AUDIT)
            housekeeping = thread.submit(self._tidy, db, done)
            try:
                super().run(rounds)
            finally:
                done.set()
            housekeeping.result()
            tidy_flows(db)
            assert scalar(db, "select count(*) from turns") == 0

    def _tidy(self, db, done):
        while not done.wait(0.03):
            with self._tidying:
                tidy_flows(db)

    def _rest(self, db, workers, claimer):
        """A whole window passes without a start, so no rate limit explains a free slot."""
        for worker in workers:
            worker.follow_deploy()
        with self._tidying:
            time.sleep(SPAN / 1e6)
            while claimer.commit([], room=100, greedy=True):
                time.sleep(SPAN / 1e6)
            super()._rest(db, workers, claimer)


@pytest.mark.parametrize("seed", SEEDS)
def test_caps_limits_and_turns_hold_whatever_happens_at_once(url, at, seed):
    migrate(at(url))
    Turns(at(url), seed).run(ROUNDS // 2)
    with open_connection(at(url)) as db:
        full = (
            f"select exists ({RATES[0]} where starts = most union {RATES[1]} where starts = most)"
        )
        assert scalar(db, full), "no limit was ever reached"
