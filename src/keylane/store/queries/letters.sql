-- name: locate_letters
select position, (select id::text from environment) as identity,
    (select coalesce(max(introduced_at), 0) from deployments) as deployed_at
from letter_position;

-- name: read_key_paths
select names_of(agent) as names, definition from deployed_agents;

-- name: forget_letters
-- Erased letters stay erased, whatever Kafka has lost.
with moved as (
    update letter_position set position = %(new)s where position = %(old)s returning true
), dropped as (
    delete from letters where state <> 'erased' and exists (select from moved)
), kept as (
    update letters set present = false where state = 'erased' and exists (select from moved)
)
select * from moved;

-- name: move_letter_position
update letter_position set position = %(new)s where position = %(old)s returning true;

-- name: copy_marks
-- A mark with no state was deleted.
with moved as (
    update letter_position set position = %(new)s where position = %(old)s returning true
), marks as (
    select m.* from moved, json_to_recordset(%(marks)s::json)
        m (part integer, place bigint, at bigint, state text, mark text)
), dropped as (
    delete from letters l using marks m
    where m.state is null and (l.part, l.place, l.at) = (m.part, m.place, m.at)
), filtered as (
    insert into filtered_replays
    select f.* from moved, json_to_recordset(%(filtered)s::json) f (run_id text, at bigint)
    on conflict do nothing
), marked as (
    insert into letters as l (part, place, at, state, mark)
    select * from marks where state is not null
    on conflict (part, place, at) do update set state = excluded.state, mark = excluded.mark,
        source_offset = case when excluded.state <> 'erased' then l.source_offset end,
        terms = case when excluded.state <> 'erased' then l.terms end,
        body = case when excluded.state <> 'erased' then l.body end
    where l.state <> 'erased'
)
select * from moved;

-- name: copy_letters
with moved as (
    update letter_position set position = %(new)s where position = %(old)s returning true
), copied as (
    insert into letters as l (part, place, at, source_offset, terms, body, state, mark, present)
    select n.*, true from moved, json_to_recordset(%(letters)s::json)
        n (part integer, place bigint, at bigint, source_offset bigint, terms bigint[], body text,
            state text, mark text)
    on conflict (part, place, at) do update set present = true,
        state = case when excluded.state = 'erased' then 'erased' else l.state end,
        mark = case when l.state = 'erased' then l.mark else coalesce(excluded.mark, l.mark) end,
        source_offset = case when l.state <> 'erased' then excluded.source_offset end,
        terms = case when l.state <> 'erased' then excluded.terms end,
        body = case when l.state <> 'erased' then excluded.body end
)
select * from moved;

-- name: list_erased_letters
select part, place, at, mark from letters
where state = 'erased' and (part, place, at) > (%(part)s, %(place)s, %(at)s)
order by part, place, at limit %(limit)s;

-- name: find_gone_letters
-- Those that have expired, and marks that have no letter.
select * from (
    select l.* from unnest(%(firsts)s::bigint[]) with ordinality f (first, number), lateral (
        select part, place, at, state from letters
        where part = number - 1 and place < first and present order by place limit %(limit)s
    ) l
    union all
    (select part, place, at, state from letters where not present limit %(limit)s)
) gone
where (select position from letter_position) = %(position)s limit %(limit)s;

-- name: drop_letters
delete from letters l
using unnest(%(parts)s::integer[], %(places)s::bigint[], %(ats)s::bigint[]) g (part, place, at)
where (l.part, l.place, l.at) = (g.part, g.place, g.at);

-- name: drop_filtered_replays
delete from filtered_replays f
where not exists (select from letters where body is not null and at <= f.at);

-- name: list_letters
select body, state from letters
where (%(settled)s and body is not null or not %(settled)s and state = 'open' and present)
    and (%(term)s::bigint is null or terms @> array[%(term)s::bigint])
    and (at, source_offset, part, place) > (%(at)s, %(source_offset)s, %(part)s, %(place)s)
order by at, source_offset, part, place limit %(limit)s;

-- name: count_letters
select count(*) from (
    select from letters
    where (%(settled)s and body is not null or not %(settled)s and state = 'open' and present)
        and (%(term)s::bigint is null or terms @> array[%(term)s::bigint])
    limit %(most)s
) counted;

-- name: read_newest_letter
select body, state from letters where body is not null
order by at desc, source_offset desc, part desc, place desc limit 1;

-- name: read_letter
select body, state, mark from letters where part = %(part)s and place = %(place)s and body is not null;

-- name: find_letters
-- By way of the terms: a walk in order of age would read every letter to find none.
with found as materialized (
    select at, source_offset, part, place from letters
    where terms @> array[%(term)s::bigint]
        or part = %(own_part)s and place = %(own_place)s and body is not null
)
select body, state from (
    select * from found
    where (at, source_offset, part, place) < (%(at)s, %(source_offset)s, %(part)s, %(place)s)
    order by at desc, source_offset desc, part desc, place desc limit %(limit)s
) f join letters using (part, place, at)
order by at desc, f.source_offset desc, part desc, place desc;

-- name: count_found_letters
select count(*) from (
    select from letters
    where terms @> array[%(term)s::bigint]
        or part = %(own_part)s and place = %(own_place)s and body is not null
    limit %(most)s
) counted;

-- name: read_letters_by_terms
select body, state from unnest(%(terms)s::bigint[]) term, lateral (
    select * from letters where terms @> array[term] offset 0
) l
order by at, source_offset, part, place;

-- name: read_filtered_replays
select run_id from filtered_replays where run_id = any (%(ids)s);
