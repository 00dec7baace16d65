-- How far each schedule has ticked for each of its agents.
create table schedules (
    name text collate "C" not null,
    original text not null,  -- the name that the agent first had
    agent text not null,
    expression text not null,
    timezone text not null,
    catch_up text not null,
    missed_after bigint not null,
    next_at bigint not null,  -- the first tick that has been neither sent nor skipped
    last_at bigint,
    last_run_id text collate "C",
    skipped bigint not null,
    alarm text,  -- the id under which health has been told that a tick is overdue
    alarm_at bigint,  -- that tick
    revision bigint not null,  -- when the row was written. A writer names the one that it has read
    primary key (name, original)
);

-- Ticks from the commit that sends them until their run is stored. Nothing else would tell of one
-- that waits in Kafka, or bring it back if that topic were lost.
create table sent_ticks (
    run_id text collate "C" primary key,
    name text collate "C" not null,
    original text not null,
    at bigint not null,
    sent_at bigint not null,
    command bytea not null
);

create index sent_ticks_by_schedule on sent_ticks (name, original);
