alter table sessions
    add column scope text collate "C",  -- set if several agents may share it
    -- For each agent, the number and the writer of its latest answered turn, as [3, "run/at"].
    add column answered jsonb not null default '{}';

-- A turn that a run has begun. If the run ends without saving it, it is finished from the journal.
create table session_drafts (
    life bigint not null references sessions on delete cascade,
    run_id text collate "C" not null,
    slot text collate "C" not null,
    body text not null,
    opened_at bigint not null,
    primary key (life, run_id, slot)
);

create index session_drafts_by_run on session_drafts (run_id);
