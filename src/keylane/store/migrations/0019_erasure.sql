-- That an erasure happened, and how much it took. Nothing here says of whom.
create table erasures (
    id bigint generated always as identity primary key,
    erased_at bigint not null,
    erased_by text not null,
    runs bigint not null default 0,
    cancelled bigint not null default 0,
    sessions bigint not null default 0,
    shared_sessions bigint not null default 0,
    summaries bigint not null default 0,
    dead_letters bigint not null default 0,
    unknown_effects bigint not null default 0,
    uncompensated bigint not null default 0,
    topics text not null  -- JSON: what had to wait, and until when
);

-- The runs that an erasure has taken, for as long as Kafka or a late write could bring one back.
create table erased_runs (
    run_id text collate "C" primary key,
    erasure bigint not null references erasures,
    removed_at bigint,  -- null while it is open, or on its way
    admission text  -- only where its event was read, so that a recovery does not route that again
);

create index erased_runs_pending on erased_runs (run_id) where removed_at is null;

-- Who wrote to a session in runs that retention has removed. `lane` and `subject` are digests.
create table session_writers (
    life bigint not null references sessions on delete cascade,
    run_id text collate "C" not null,
    turns_before bigint not null,
    agent text not null,
    lane text collate "C" not null,
    subject text collate "C",
    primary key (life, run_id)
);

-- How often turns were erased from it. A run that opened it earlier stores no summary or cookies.
alter table sessions add column erasures bigint not null default 0;

-- The calls of unknown effect that an erasure took from a session, until they are settled.
create table erased_doubts (
    session_id text collate "C" not null,
    token text collate "C" not null,
    body text not null,  -- a turn with no messages, and a digest of the call
    primary key (session_id, token)
);

-- Sessions that have lost turns, until the runs that summarised those have been looked for.
create table left_sessions (
    id bigint generated always as identity primary key,
    erasure bigint not null references erasures,
    life bigint not null,
    turns_before bigint not null,
    erasures bigint,  -- the session's count afterwards; null if it was gone
    since bigint not null
);

-- Other people's runs that have read an erased turn. Each loses its summaries once it has ended.
create table erased_readers (
    run_id text collate "C" primary key,
    erasure bigint not null references erasures
);
