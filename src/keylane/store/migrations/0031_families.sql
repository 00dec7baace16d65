-- What the search for cycles keeps of an awaited child: see functions/children/cycles.sql.
alter table children
    add column queues boolean,  -- null until it has passed; false if a busy lane drops it
    add column kept_slot bigint[];  -- the owner and batch of the claim whose slot waits for it

-- "POSIX" sorts as "C" does. Asking for it leaves the planner one index to choose.
create index children_awaited_in on children (lane collate "POSIX", parent collate "POSIX")
    where awaited and answer is null and queues is not null;
create index children_awaited_by on children (parent, lane)
    where awaited and answer is null and queues is not null;
create index children_awaited_of on children (agent collate "POSIX", parent collate "POSIX")
    where awaited and answer is null and queues is not null;
create index children_keeping_slots on children (kept_slot, parent)
    where awaited and answer is null and queues is not null and kept_slot is not null;
create index children_delayed on children (agent) where due > 0;

-- The parents that health has been told await a child that cannot start.
create table held_parents (
    run_id text collate "C" primary key,
    child text collate "C" not null,
    trouble text not null
);

-- Whose data a child was given, once retention has removed the run that gave it. `origin` is a
-- digest of that run's key or subject, or the id of an ancestor that is still stored.
create table child_origins (
    origin text collate "C" not null,
    run_id text collate "C" not null,
    primary key (origin, run_id)
);

create index child_origins_by_run on child_origins (run_id);
