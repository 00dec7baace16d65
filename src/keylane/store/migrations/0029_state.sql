-- The state of a lane. A row with no value says who cleared it, until retention removes it.
create table states (
    lane text collate "C" primary key,
    agent text collate "C" not null,
    key text,  -- as JSON, shortened to be shown; null once it is erased
    key_path text,
    v smallint not null default 1,  -- of the value's format
    value text,
    shown text,  -- as plain JSON without its secrets, if the value is not that
    run_id text collate "C",  -- the latest to change it
    changed_at bigint,
    expires_at bigint,
    clears integer not null default 0,  -- a run that read it before the latest stores nothing
    cleared_by text,
    cleared_at bigint,
    missed_runs integer not null default 0,  -- they completed, and a restore forgot their changes
    restored_at bigint
);

create index states_by_agent on states (agent, lane);
create index states_by_expiry on states (expires_at) where expires_at is not null;
create index states_without_value on states (lane) where value is null;

-- The people whose events have changed a state, where its key is not the person.
create table state_subjects (
    lane text collate "C" not null references states on delete cascade,
    subject text collate "C" not null,  -- a digest
    primary key (lane, subject)
);

create index state_subjects_by_subject on state_subjects (subject);

alter table erasures add column states integer not null default 0;
