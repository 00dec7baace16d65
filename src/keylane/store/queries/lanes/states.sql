-- name: read_state
select v, case when state_stands(s) then value end, clears, expires_at is not null, key_path,
    case when restored_at > coalesce(changed_at, 0) then missed_runs else 0 end
from states s where lane = %(lane)s;

-- name: list_states
select lane as state_id, agent as agent_name, key, octet_length(value) as size, run_id, changed_at,
    expires_at, missed_runs
from states s
where (%(agent)s::text is null or agent = any (names_of(%(agent)s)))
    and (%(only)s::text is null or lane = %(only)s)
    and lane > coalesce(%(after)s::text, '') and (state_stands(s) or missed_runs > 0)
order by lane limit %(limit)s;

-- name: count_states
select count(*) from (
    select from states s
    where (%(agent)s::text is null or agent = any (names_of(%(agent)s)))
        and (state_stands(s) or missed_runs > 0)
    limit %(most)s
) counted;

-- name: show_state
select lane as state_id, agent as agent_name, key, key_path, run_id, changed_at, expires_at,
    missed_runs, cleared_by, cleared_at,
    case when state_stands(s) then octet_length(value) end as size,
    case when state_stands(s) then coalesce(shown, value) end as shown,
    (
        select run_id from live where lane = s.lane and started_at is not null order by seq limit 1
    ) as open_run_id
from states s where lane = %(lane)s;

-- name: clear_state
select clear_states(array[%(lane)s], %(by)s, false);

-- name: delete_old_states
-- Those that have expired or hold nothing, once no run has them. Who cleared one is kept a while.
delete from states where lane = any (array(
    select lane from states s
    where (expires_at < %(now)s or (value is null and missed_runs = 0
            and (key is null or coalesce(cleared_at, 0) < %(before)s)))
        and not exists (select from live where live.lane = s.lane and started_at is not null)
    limit %(limit)s for update skip locked
));

-- name: states_of_person
-- `lanes` have the person as their key. Any other is `shared` if somebody else has changed it too.
-- One that was stored before its agent had a subject is known only by the latest run to change it.
select lane, key, value is not null as holds, lane <> all (%(lanes)s::text[]) and value is not null
    and (others or not (theirs or run_id = any (%(ids)s::text[]))) as shared
from states s, lateral (
    select count(*) filter (where subject = any (%(subjects)s::text[])) > 0 as theirs,
        count(*) filter (where subject <> all (%(subjects)s::text[])) > 0 as others
    from state_subjects o where o.lane = s.lane
) people
where (theirs or not others or lane = any (%(lanes)s::text[]) or run_id = any (%(ids)s::text[]))
    and key is not null and lane = any (%(lanes)s::text[] || array(
    select lane from state_subjects where subject = any (%(subjects)s::text[])
    union select lane from live where run_id = any (%(ids)s::text[])
    union select lane from ended where run_id = any (%(ids)s::text[])
)::text[]);

-- name: erase_states
update erasures set states = states + clear_states(%(lanes)s::text[], erased_by, true)
where id = %(erasure)s;

-- name: note_missed_states
-- A run from before the state's latest change, clear or recovery is accounted for.
insert into states as s (lane, agent, key, missed_runs, restored_at)
select lane, min(agent), min(key), count(*), now_us()
from unnest(
    %(lanes)s::text[], %(agents)s::text[], %(keys)s::text[], %(ids)s::text[], %(ats)s::bigint[]
) given(lane, agent, key, run_id, at)
where not exists (select from ended where run_id = given.run_id)
    and not exists (select from erased_runs where run_id = given.run_id)
    and not exists (
        select from states o
        where o.lane = given.lane and greatest(o.changed_at, o.cleared_at, o.restored_at) >= given.at
    )
group by lane
on conflict (lane) do update
set missed_runs = s.missed_runs + excluded.missed_runs, restored_at = excluded.restored_at;

-- name: stale_states
select agent, key, missed_runs, count(*) over () as total from states
where missed_runs > 0 and restored_at > coalesce(changed_at, 0) order by agent, key limit %(limit)s;
