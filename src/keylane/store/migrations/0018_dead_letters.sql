-- An index of the `dead-letters` topic, with the marks from `replays`. Kafka holds the truth.
create table letters (
    part integer not null,
    place bigint not null,  -- its offset
    at bigint not null,  -- in milliseconds. Offsets start again in a remade topic
    state text collate "C" not null default 'open',
    mark text,
    present boolean not null default false,  -- a mark is read before its letter
    -- These are null until the letter is read, and once it is erased.
    source_offset bigint,
    terms bigint[],  -- digests of what it is found by
    body text,  -- as it is listed
    primary key (part, place, at)
);

create index letters_by_age on letters (at, source_offset, part, place) where body is not null;
create index letters_open on letters (at, source_offset, part, place)
    where state = 'open' and present;
create index letters_by_term on letters using gin (terms) with (gin_pending_list_limit = 512);
create index letters_awaited on letters (part, place) where not present;

-- The run ids of replayed events that their connector's `when` left out.
create table filtered_replays (
    run_id text collate "C" primary key,
    at bigint not null  -- in milliseconds
);

create table letter_position (position text not null);
alter table letter_position replica identity full;
insert into letter_position values ('{}');
