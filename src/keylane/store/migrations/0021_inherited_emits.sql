-- The records that a retry or a reopening has inherited, until their topics have them.
create table inherited_emits (
    id text collate "C" not null,  -- its operation id
    run_id text collate "C" not null,
    agent text not null,
    topic text not null,
    at bigint not null,
    told_rejected boolean not null,  -- or the run was told that it waits
    primary key (id, run_id)
);

-- A compacted topic rejected it for that.
alter table settled_emits add column keyless boolean not null default false;
