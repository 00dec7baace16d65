-- `session_id` names an agent and a key. `life` is never reused, so a run that opened a session
-- cannot write to the one that took its place after a delete or an expiry.
create table sessions (
    life bigint generated always as identity primary key,
    session_id text collate "C" not null unique,
    agent text collate "C" not null,
    key text,  -- as JSON, shortened to be shown; null for the agent's shared session
    runs bigint not null default 0,  -- that have saved a turn
    opened_by text collate "C" not null,  -- the latest run to open it
    writer text,  -- of the latest turn, so that a save can be sent again
    prompt_tokens bigint not null default 0,
    summary text,
    summarised bigint not null default 0,  -- the summary stands for the turns up to this one
    browser_state text,
    created_at bigint not null,
    active_at bigint not null,
    expires_at bigint
);

create index sessions_by_expiry on sessions (expires_at) where expires_at is not null;
create index sessions_never_saved on sessions (active_at) where runs = 0;

-- What one run added. A row is written once, so a save costs the same in a session of any length.
create table session_turns (
    life bigint not null references sessions on delete cascade,
    number bigint not null,
    writer text not null,
    body text not null,
    primary key (life, number)
);

-- A session is not inactive while the run that opened it goes on, however long that waits.
create function session_is_idle(s sessions) returns boolean language sql stable as $$
    select not exists (select from live where run_id = s.opened_by)
$$;
