-- Rate limits. A limit's row is its lock, and counts what it has allowed.
create table rates (
    name text collate "C" primary key,
    spent bigint not null default 0
);

-- One row for each thing that a limit has allowed, until it leaves the window.
create table rate_spends (
    name text collate "C" not null,
    n bigint not null,
    at bigint not null,  -- a limit that is changed counts from here, with its new length
    expires_at bigint not null,
    primary key (name, n)
);

-- The limits of tools and providers. A limit's row is its lock.
create table limits (
    name text collate "C" primary key,
    -- Its terms, as last given. A provider that only asks for pauses has no `most`.
    most integer,
    span bigint not null,
    used integer not null default 0,  -- how many of its places are later than `counted_from`
    counted_from bigint not null default 0,
    expires_at bigint not null default 0,  -- from then on it holds nothing back
    engaged boolean not null default false,  -- steps wait for it, or its provider refuses
    backlog_until bigint not null default 0,  -- an estimate of when the last waiter's turn comes
    crew bigint,  -- the workers that there were when its terms were last given
    held_until bigint not null default 0,
    refusing_since bigint,  -- the end of the first pause that no answer has followed
    refusing_until bigint,  -- the end of the latest
    passed integer  -- requests since the latest pause, until nobody waits
);
create index limits_engaged on limits (name) where engaged;

-- A place: one call that a limit has allowed. It is dated ahead until that has arrived.
create sequence limit_place_numbers;
create table limit_places (
    name text collate "C" not null,
    n bigint not null,
    at bigint not null,
    expires_at bigint not null,  -- by the terms under which it was taken
    primary key (name, n)
);
create index limit_places_by_time on limit_places (name, at);

-- The steps that wait for a place.
create table limit_waiters (
    step text collate "C" primary key,
    name text collate "C" not null,
    run_id text collate "C" not null,
    turn text collate "C" not null,  -- as in `limit_turns`
    rank float not null,  -- its run's priority, negated
    since bigint not null,
    called_at bigint,  -- when its run was woken to take a place
    agent text collate "C",  -- its run's, as long as a pause of that agent would hold it
    aside boolean not null  -- such a pause does, so it is out of the line
);
create index limit_waiters_in_line on limit_waiters (name, turn, rank, since, step)
    where called_at is null and not aside;
create index limit_waiters_by_age on limit_waiters (name, turn, since, step)
    where called_at is null and not aside;
create index limit_waiters_by_agent on limit_waiters (name, agent, aside, since)
    where agent is not null;
create index limit_waiters_by_run on limit_waiters (run_id, name) where agent is not null;
create index limit_waiters_aside on limit_waiters (name) where aside;
create index limit_waiters_called on limit_waiters (name, called_at) where called_at is not null;

-- The tenants in a limit's line. Each with a waiter in it that has yet to be woken has a row.
create table limit_turns (
    name text collate "C" not null,
    -- As in `live`, or '-' for the runs that have none, or '' for the handlers of cancelled runs.
    turn text collate "C" not null,
    place bigint not null,  -- the lowest is next
    passes integer not null default 0,  -- its calls that went past its oldest waiter
    primary key (name, turn)
);
create index limit_turns_in_order on limit_turns (name, place);
