-- Agents with a `rate_limit`, a `priority` or a `tenant`. See functions/turns.sql.

-- The agent's flow, a space, and a digest of the tenant. Null for the runs of any other agent.
alter table live add column turn text collate "C";

-- `is null` would not do here: the planner rewrites a comparison of that with a constant.
create index live_turn_by_priority on live (turn, num_nulls(started_at), priority desc, due, run_id)
    where turn is not null and state = 'ready' and quarantine is null;
create index live_turn_by_age on live (turn, num_nulls(started_at), due, run_id)
    where turn is not null and state = 'ready' and quarantine is null;
create index live_turn_running on live (turn) where turn is not null and state = 'running';

-- Its limits, as `store/flows.py` writes them. Null if it has none of the three fields.
alter table deployed_agents add column terms jsonb;

-- One row for each such agent. Whoever changes its turns or spends its limits has locked it.
create table flows (
    flow text collate "C" primary key,  -- the agent's original name
    names text[] not null,  -- under which its runs have been given a turn
    terms jsonb not null,  -- by which its turns were last judged
    round bigint not null default 0,
    passes integer not null default 0  -- starts that went past its longest-ready run
);

-- One row for each tenant that has a run which is ready or running.
create table turns (
    turn text collate "C" primary key,
    flow text collate "C" not null,
    round bigint not null,  -- of its next turn
    place bigint not null,  -- when it joined the line, or last had a turn
    passes integer not null default 0,  -- its starts that went past its own longest-ready run
    -- Of the runs that its own limits let it take now:
    priority float,  -- the highest
    since bigint,  -- since when the oldest is ready. Null if there is none
    resumes boolean not null,  -- whether one has started before
    free_at bigint,  -- if its rate limit holds a run back: until when
    idle boolean not null  -- it only remembers having had its turn in this round
);

create index turns_in_order on turns (flow, round, priority desc, place) where since is not null;
create index turns_resuming on turns (flow, round, priority desc, place) where resumes;
create index turns_by_age on turns (flow, since) where since is not null;
create index turns_limited on turns (flow, free_at) where free_at is not null;
create index turns_idle on turns (flow) where idle;

-- Tenants whose rows in `turns` are out of date. Adding one waits for nobody.
create table stale_turns (
    flow text collate "C" not null,
    n bigint generated always as identity,
    turn text collate "C" not null,
    primary key (flow, n)
);
