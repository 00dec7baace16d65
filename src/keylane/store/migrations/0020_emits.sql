-- The records that runs have emitted, until their topics have them.
create table emits (
    id text collate "C" primary key,  -- its operation id
    run_id text collate "C" not null,
    agent text not null,
    topic text collate "C" not null,
    at bigint not null,
    record bytea not null,
    n bigint generated always as identity
) with (autovacuum_vacuum_scale_factor = 0.05, vacuum_truncate = false);
create index emits_in_order on emits (topic, n);
create index emits_by_run on emits (run_id);

-- Which node writes to a topic. This only spares them a fight: Kafka fences the one that has lost.
create table emit_topics (
    topic text collate "C" primary key,
    holder text not null,
    until bigint not null,
    refusal text  -- why its records wait
);

-- The records that became dead letters, and those that a recovery has found to be in Kafka.
create table settled_emits (
    id text collate "C" primary key,
    run_id text collate "C",
    rejected boolean not null,
    at bigint not null
);
