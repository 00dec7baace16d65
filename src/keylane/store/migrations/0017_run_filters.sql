-- Filtering runs, and acting on all that a filter finds.

alter table ended
    -- The last one that ran it, or '' if none did. '?' until housekeeping has read the journal of a
    -- run that ended before this column came.
    add deployment text collate "C" not null default '?',
    add cause text collate "C";  -- of a failed run: see `cause_of`

-- A preview, and how far its action has come. The filter is not kept: it may name a person.
create table bulk_actions (
    id text collate "C" primary key,
    action text not null,
    only_queued boolean not null,
    created_at bigint not null,
    counts text not null,  -- JSON: how many runs are left for each reason, and under '' the others
    done bigint not null default 0,
    refused bigint not null default 0
);

-- The runs that a preview counted, in the order in which they are taken.
create table bulk_runs (
    id text collate "C" not null,
    place bigint not null,
    run_id text collate "C" not null,
    refusal text,
    primary key (id, place)
);
