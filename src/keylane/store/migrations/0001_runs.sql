-- Times are microseconds since the epoch, by the database's clock. Free text (keys, errors,
-- decisions) is stored as JSON in text columns, which carries NUL and keeps the order of fields.

create table deployments (
    id text primary key,
    introduced_at bigint not null
);

create table deployed_agents (
    deployment text not null references deployments on delete cascade,
    agent text not null,
    slots integer not null,
    definition text not null,
    primary key (deployment, agent)
);

-- One row is one lease, covering every run that the worker owns. The id is the fencing number: it
-- is never reused, and every write by a worker locks its row first.
create table workers (
    id bigint generated always as identity primary key,
    deployment text not null references deployments,
    name text not null,
    renewed_at bigint not null,
    expires_at bigint not null,
    draining boolean not null default false,
    batch bigint not null default 0  -- its latest commit, so that one can be sent again safely
);

create table paused_agents (
    agent text primary key,
    paused_by text not null,
    paused_at bigint not null
);

-- Runs that have not ended. The rows are narrow because they are rewritten at every move.
--   held       the scheduler may still drop or replace it
--   queued     waits for an earlier run of its lane
--   ready      has the key, and waits for a slot
--   running    has a slot and an owner
--   lingering  has an owner but no slot: a cut-off call is still executing
--   waiting    suspended until `due` or a decision
create table live (
    run_id text collate "C" primary key,
    agent text collate "C" not null,
    lane text collate "C" not null,
    seq bigint not null,
    key text,
    state text collate "C" not null,
    created_at bigint not null,
    started_at bigint,
    due bigint,  -- ready: since when; waiting: until when
    deployment text,
    owner bigint,
    batch bigint,  -- the owner's commit that claimed it
    mail integer not null default 0,  -- decisions and requests since it was claimed
    request text,  -- cancel or recover
    quarantine text
) with (autovacuum_vacuum_scale_factor = 0.05);

create index live_by_lane on live (lane, seq);
create index live_ready on live (agent, (started_at is null), due, run_id)
    where state = 'ready' and quarantine is null;
create index live_owned on live (agent, state) where owner is not null;
create index live_timers on live (due) where state = 'waiting';
create index live_mail on live (owner) where mail > 0 and owner is not null;
create index live_suspended on live (run_id) where started_at is not null and state <> 'running';
create index live_quarantined on live (run_id) where quarantine is not null;

create table ended (
    run_id text collate "C" primary key,
    agent text collate "C" not null,
    lane text collate "C" not null,
    key text,
    status text collate "C" not null,
    created_at bigint not null,
    started_at bigint,
    ended_at bigint not null,
    error text,
    retried_as text
);

create index ended_by_agent on ended (agent, run_id);
create index ended_by_lane on ended (lane);
create index ended_badly on ended (status, run_id) where status <> 'completed';

create view runs as
    select run_id, agent, lane, key,
        case
            when quarantine is not null then 'quarantined'
            when state = 'running' then 'running'
            when started_at is null then 'queued'
            else 'waiting'
        end as status,
        created_at, started_at, null::bigint as ended_at, null::text as error
    from live
    union all
    select run_id, agent, lane, key, status, created_at, started_at, ended_at, error from ended;

-- A run's record and its audit history: the admission, then checkpoints. Only ever appended to.
create table journal (
    run_id text collate "C" not null,
    n bigint generated always as identity,
    body text not null,
    primary key (run_id, n)
);

-- What someone outside the run can decide: approvals, signals and unknown effects.
create table waits (
    token text collate "C" primary key,
    run_id text collate "C" not null,
    waiter text collate "C" not null,  -- the run to wake: a linked run waits on an inherited effect
    agent text not null,
    kind text not null,
    name text collate "C" not null,  -- the signal's name, or the effect's operation id
    owner text,
    deadline bigint,
    detail text not null,
    opened_at bigint not null,
    decision text
);

create index waits_by_run on waits (run_id);
create index waits_open on waits (kind, opened_at, token) where decision is null;
create index waits_by_operation on waits (name) where kind = 'effect';

-- Signals that came before their run waited for them.
create table signals (
    run_id text collate "C" not null,
    n bigint generated always as identity,
    name text not null,
    decision text not null,
    primary key (run_id, n)
);

-- Ended runs whose deliverable an operator wants checked again.
create table rechecks (
    run_id text collate "C" primary key,
    agent text not null
);

-- Run ids that were handed to a sender whose event turned out to be a duplicate.
create table duplicates (
    run_id text collate "C" primary key,
    original text collate "C" not null
);

-- Records for Kafka, written in the transaction that caused them.
create table outbox (
    id bigint generated always as identity primary key,
    parcel bytea not null
);

-- Receipts repeat themselves, so lz4 saves most of their writing. The other method costs more than
-- it saves.
do $$
begin
    alter table outbox alter parcel set compression lz4;
exception when feature_not_supported then
    alter table outbox alter parcel set storage external;
end $$;

create sequence outbox_clock;  -- when a relay last began a round

create table dispatch_positions (
    partition integer primary key,
    next_offset bigint not null
);
