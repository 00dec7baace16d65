"""What must hold of the tables. Each query gives the rows that break its rule."""

# In every snapshot. `model_caps` has each agent's slots, and since when.
ALWAYS = {
    "only the first run of a lane is active": """
        select run_id from live l where state not in ('queued', 'held')
            and exists (select from live where lane = l.lane and seq < l.seq)
    """,
    "no run is stranded": """
        select run_id from live l where state = 'queued'
            and not exists (select from live where lane = l.lane and seq < l.seq)
    """,
    # More runs than a lowered cap may go on, but none may join them.
    "an agent has no more runs than slots": """
        select agent, count(*), slots from live
        join model_caps using (agent) join model_claims c using (run_id)
        where state = 'running' group by agent, slots, since
        having count(*) > slots and max(c.at) > since
    """,
    "a run has an owner exactly while it executes": """
        select run_id from live where (state in ('running', 'lingering'))
            <> exists (select from workers where id = owner)
    """,
    "no signal is kept from a run that waits for it": """
        select run_id from waits w join signals s using (run_id, name) where w.decision is null
    """,
    "no run sleeps through a notification": """
        select run_id from live where state = 'waiting' and mail > 0
    """,
    "a run that has started is not ended as an idle one": """
        select run_id from ended where status = 'cancelled' and started_at is not null
    """,
}

# Once nothing else goes on, and a worker with room has claimed all that it can.
AT_REST = {
    "no slot is unused while a run is ready": """
        select agent from model_caps c
        where slots > (select count(*) from live where agent = c.agent and state = 'running')
            and exists (select from live where agent = c.agent and state = 'ready')
    """,
}

# Notes each claim, and refuses one of a run that has an owner.
AUDIT = """
    create table model_caps (agent text collate "C" primary key, slots integer, since bigint);
    create table model_claims (run_id text collate "C" primary key, at bigint);
    create function model_claim() returns trigger language plpgsql as $$
    begin
        if old.owner is not null then
            raise exception 'no run has two owners: %', new.run_id;
        end if;
        insert into model_claims values (new.run_id, now_us())
        on conflict (run_id) do update set at = excluded.at;
        return null;
    end $$;
    create trigger model_claim after update of batch on live
    for each row execute function model_claim();
"""


class Broken(AssertionError):
    """Its message begins with the rule."""


def require(holds, rule, evidence):
    if not holds:
        raise Broken(f"{rule}: {evidence}")


def check(db, rules):
    asked = ", ".join(f"(select r::text from ({query}) r limit 1)" for query in rules.values())
    for rule, row in zip(rules, db.execute(f"select {asked}").fetchone(), strict=True):
        require(row is None, rule, row)
