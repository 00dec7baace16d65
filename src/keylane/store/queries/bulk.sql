-- name: considered_runs
-- Part of other queries: the runs that a filter finds, each with the reason why the action leaves
-- it, or ''. The reasons are worded in operations/bulk/reasons.py.
with in_doubt as materialized (  -- an effect that has no remedy needs a person
    select unnest(array[run_id, waiter]) as run_id from waits
    where %(action)s = 'retry' and kind = 'effect' and decision is null
        and without_nul(detail) ->> 'remedy' is null
)
select m.run_id, l.seq, coalesce(l.started_at, e.started_at) as started_at,
    coalesce(l.created_at, e.created_at) as created_at,
    coalesce(case %(action)s::text
        when 'retry' then case
            when m.status <> 'failed' then 'not_failed'
            when standing_link(e.retried_as) is not null then 'linked'
            when m.run_id in (select run_id from in_doubt) then 'in_doubt'
        end
        when 'reopen' then case
            when m.status <> 'completed' then 'not_completed'
            when standing_link(e.retried_as) is not null then 'linked'
        end
        when 'recheck' then case when m.status <> 'completed' then 'not_completed' end
        when 'recover' then case
            when l.run_id is null or m.status not in ('running', 'waiting') then 'not_started'
            when l.recovered then 'recovered'
        end
        when 'cancel' then case
            when l.run_id is null then 'ended'
            when l.request in ('cancel', 'force') then 'cancelling'
        end
        when 'force_cancel' then case when l.run_id is null then 'ended' end
        when 'acknowledge' then case
            when m.run_id = any (array(select run_id from pending_finishes)) then 'no_alarm'
            when m.run_id in (select run_id from unresolved_runs) then null
            when e.resolved_by is not null then 'resolved'
            when m.status = 'failed' or exists (
                select from verdicts where id = m.run_id || ' ' || coalesce(l.agent, e.agent)
                    and (acknowledged or claimed_at > now_us() - 60000000)
                offset 0
            ) then 'acknowledged'
            else 'no_alarm'
        end
        when 'migrate' then case
            when m.status not in ('quarantined', 'waiting') then 'not_quarantined'
        end
        else case when m.status <> 'quarantined' then 'not_quarantined' end
    end, '') as reason
from ({matching_runs}) m left join live l using (run_id) left join ended e using (run_id)
where not %(outdated)s or m.status = 'quarantined' or m.run_id in ({list_outdated})

-- name: count_considered_runs
select reason, count(*) from ({considered_runs}) c group by reason;

-- name: preview_bulk_action
-- A cancel takes the runs that have not started first, from the back of each lane, so that none of
-- them gets a key or a slot that it frees. The others go in the order in which their keys were
-- held, and a linked run takes the place of the first run of its event.
with recursive considered as materialized ({considered_runs}), linked(run_id, earlier) as (
    select run_id, run_id from considered where reason = '' and %(action)s = 'retry'
    union all
    select linked.run_id, e.run_id from linked join ended e on e.retried_as = earlier collate "default"
), firsts as (
    select linked.run_id, min(started_at) as started_at
    from linked join ended e on e.run_id = earlier where earlier <> linked.run_id group by 1
), kept as (
    insert into bulk_runs (id, place, run_id)
    select %(id)s, row_number() over (order by
        case when %(action)s in ('cancel', 'force_cancel', 'abort')
            then row(c.started_at is not null, -seq) end,
        coalesce(f.started_at, c.started_at, created_at), created_at, run_id
    ), run_id
    from considered c left join firsts f using (run_id) where reason = ''
)
insert into bulk_actions (id, action, only_queued, created_at, counts)
select %(id)s, %(action)s, %(status)s::text is not distinct from 'queued', now_us(),
    coalesce(json_object_agg(reason, runs), '{}')
from (select reason, count(*) as runs from considered group by reason) counted
returning *;

-- name: read_bulk_action
select * from bulk_actions where id = %(id)s and created_at > now_us() - %(life)s;

-- name: lock_bulk_action
select pg_try_advisory_lock(hashtextextended(current_schema() || %(id)s, 0));

-- name: unlock_bulk_action
select pg_advisory_unlock(hashtextextended(current_schema() || %(id)s, 0));

-- name: next_bulk_runs
-- With whether each is no longer what the preview showed.
select place, run_id, case
    when a.action = 'acknowledge' then exists (
        select from runs r left join verdicts v on v.id = r.run_id || ' ' || r.agent
        where r.run_id = b.run_id and (
            r.status = 'failed' and r.ended_at > a.created_at
            or v.at > a.created_at and needs_person(v.verdict, v.acknowledged)
        )
        offset 0
    )
    else a.only_queued
        and exists (select from live where run_id = b.run_id and started_at is not null offset 0)
end as changed
from bulk_runs b join bulk_actions a using (id)
where id = %(id)s and place > %(after)s and place <= %(after)s + %(limit)s order by place;

-- name: record_bulk_progress
with noted as (
    update bulk_runs b set refusal = r.error
    from unnest(%(places)s::bigint[], %(errors)s::text[]) r(place, error)
    where id = %(id)s and b.place = any (%(places)s) and b.place = r.place
)
update bulk_actions
set done = done + %(done)s, refused = refused + cardinality(%(places)s::bigint[])
where id = %(id)s returning *;

-- name: list_bulk_refusals
select place, run_id, refusal from bulk_runs
where id = %(id)s and place > %(after)s and refusal is not null order by place limit %(limit)s;

-- name: delete_bulk_actions
with gone as (
    delete from bulk_actions where id = %(id)s or created_at < now_us() - %(life)s returning id
)
delete from bulk_runs where id = any (array(select id from gone));
