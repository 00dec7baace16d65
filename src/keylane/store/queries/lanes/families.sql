-- name: retries_of_holder
-- Part of other queries: a child's holder and its retries, which a parent follows only while it waits.
with recursive chain(run_id, depth) as (
    select c.holder, 0
    union all
    select retried_as, depth + 1 from chain, lateral (
        select retried_as from ended where run_id = chain.run_id and retried_as is not null offset 0
    ) linked
)
select * from chain

-- name: child_states
-- Part of other queries: a parent's children, each with the run that answers for it.
select c.run_id, latest.run_id as holder, c.agent, c.awaited and c.answer is null as awaited, c.asked_at, c.due,
    coalesce(l.key, e.key) as key, e.ended_at, coalesce(e.error, to_json(c.refusal)::text) as error,
    case
        when l.quarantine is not null then 'quarantined'
        when l.state = 'running' then 'running'
        when l.started_at is not null then 'waiting'
        when l.run_id is not null then 'queued'
        when e.status is not null then e.status
        when c.refusal is not null then 'refused'
        when c.due is not null then 'delayed'
        when c.answer is null or latest.depth > 0 then 'arriving'
        else 'removed'
    end as status
from children c
cross join lateral (select * from ({retries_of_holder}) own order by depth desc limit 1) latest
left join lateral (select * from live where run_id = latest.run_id offset 0) l on true
left join lateral (select * from ended where run_id = latest.run_id offset 0) e on true
where c.parent = %(parent)s

-- name: list_children
select run_id, agent as agent_name, status, awaited, key, nullif(holder, run_id) as answered_by,
    asked_at, due as due_at, ended_at, error
from ({child_states}) c
where run_id > %(after)s and (%(status)s::text is null or status = %(status)s)
order by run_id limit %(limit)s;

-- name: count_children
select status, count(*) from ({child_states}) c group by status order by status;

-- name: ids_of_children
select run_id from children where parent = %(parent)s
union select own.run_id from children c, lateral ({retries_of_holder}) own
where parent = %(parent)s and holder is not null;

-- name: read_awaited
-- How many children a run awaits, the first of them, and the run's verdict if that is `stuck`.
select count(*) as children, min(holder) as first, (
    select body from verdicts where id = %(parent)s || ' ' || %(agent)s and verdict = 'stuck'
) as stuck
from children where parent = %(parent)s and awaited and answer is null and refusal is null;

-- name: count_open_children
select agent, 'awaited', count(*) from children where awaited and answer is null group by agent
union all
select agent, 'delayed', count(*) from children where due > 0 group by agent;

-- name: changes_of_held_parents
-- The parents whose first child that cannot start is not the one that health was told of.
with found as (
    select distinct on (parent) parent as run_id, holder as child,
        format('run %%s cannot start: %%s', holder, cause) as trouble
    from children c left join lateral (
        select run_id, started_at, quarantine from live where run_id = c.holder offset 0
    ) l on true, lateral (
        select case
            when l.started_at is not null then null
            when l.quarantine is not null then 'it is quarantined'
            when l.run_id is null and exists (select from ended where run_id = c.holder) then null
            when agent = any (%(deserted)s::text[]) then %(no_worker)s
            when l.run_id is null and holder < %(sent_before)s then 'it has not arrived'
        end as cause
    ) why
    where awaited and answer is null and refusal is null and cause is not null
    order by parent, holder
)
select run_id, (select agent from live where live.run_id = both_sides.run_id) as agent, child, trouble
from (
    select run_id, coalesce(found.child, told.child) as child, found.trouble
    from found full join held_parents told using (run_id)
    where found.trouble is distinct from told.trouble
) both_sides;

-- name: report_held_parents
with given as (
    select * from unnest(%(ids)s::text[], %(children)s::text[], %(troubles)s::text[])
        given(run_id, child, trouble)
), cleared as (
    delete from held_parents where run_id in (select run_id from given where trouble is null)
), noted as (
    insert into held_parents select * from given where trouble is not null
    on conflict (run_id) do update set child = excluded.child, trouble = excluded.trouble
)
insert into outbox (parcel) select %(record)b::bytea where %(record)b::bytea is not null;

-- name: descendants_of
-- Of these runs, and of the removed runs that had one of these digests. Only those that are stored,
-- or still to come.
with recursive kin(run_id) as (
    select unnest(%(ids)s::text[]) collate "C"
    union
    select run_id from child_origins where origin = any (%(digests)s::text[])
    union
    select next from kin, lateral (
        select run_id from children where parent = kin.run_id
        union all select run_id from child_origins where origin = kin.run_id
        union all select retried_as from ended where run_id = kin.run_id and retried_as is not null
        offset 0
    ) below(next)
)
select run_id from kin where is_stored_or_coming(run_id)
except select unnest(%(ids)s::text[]);

-- name: read_coming_children
select submit from children c
where submit is not null and not exists (select from runs where run_id = c.holder);

-- name: drop_unsent_children
select drop_unsent_children(%(ids)s::text[]);

-- name: erase_children
select erase_children(%(ids)s::text[]);

-- name: runs_with_descendants
select run from unnest(%(ids)s::text[]) run
where exists (select from children where parent = run offset 0)
    or exists (select from child_origins where origin = run offset 0)
order by run collate "C";

-- name: hand_down_origins
select hand_down_origins(%(run_id)s, %(digests)s::text[], %(leaving)s::text[]);
