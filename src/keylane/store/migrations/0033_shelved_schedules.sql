-- Where a schedule stood when a deployment removed it or gave it other times. If a newer one had
-- only lost its workers for a while, that goes on from here.
create table shelved_schedules (
    name text collate "C" not null,
    original text not null,
    expression text not null,
    timezone text not null,
    next_at bigint not null,
    last_at bigint,
    last_run_id text collate "C",
    skipped bigint not null,
    shelved_by text not null,  -- a deployment
    shelved_at bigint not null,
    primary key (name, original)
);
