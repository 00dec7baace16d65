-- The runs that other runs have asked for. A row is written in its parent's commit.
create table children (
    id text collate "C" primary key,  -- the same whenever the parent, or its retry, asks again
    parent text collate "C" not null,  -- the run that asked for it last
    root text collate "C" not null,
    run_id text collate "C" not null,  -- as the parent was told
    -- The run that answers: that one, or its retry, or one that took its event over. Null if it
    -- was refused before it was sent.
    holder text collate "C",
    shared boolean not null default false,  -- the holder has other events too
    agent text collate "C" not null,
    lane text collate "C" not null,
    tenant text,
    asked_at bigint not null,
    awaited boolean not null,
    answer bigint,  -- set when the holder has ended, or was refused. It rises for each parent
    refusal text,
    cancel text,  -- the detail of a cancel, until the holder has ended
    submit text,  -- the holder's command, with its payload, until it has ended
    due bigint,  -- when to send that. Null once it is sent
    retries text  -- the run to link the holder from, until it is sent
);

create index children_by_parent on children (parent, run_id);
create index children_awaited on children (parent, answer) where awaited;
create index children_by_holder on children (holder);
create index children_by_run on children (run_id);
create index children_cancelled on children (id) where cancel is not null;

create sequence child_answers;

-- Rows of `children` to look at again. Whoever holds a lane only appends here.
create table child_news (
    due bigint not null,
    n bigint generated always as identity,
    id text collate "C" not null,
    ended text,  -- the run whose end this is. An erasure may remove it before anyone looks
    primary key (due, n)
);
