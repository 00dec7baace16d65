-- name: read_child_answers
select * from answers_after(%(parent)s, %(after)s::bigint, %(limit)s::integer);

-- name: read_child_id
select run_id from children where id = %(id)s and holder is not null;

-- name: read_unadmitted_child
-- With the columns of `read_run`.
select submit, due, cancel, 'queued' as status, null as state, null as owner, null as quarantine,
    null as retried_as, null as resolved_by, null as started_at, null as turn, null as behind,
    case when cancel is not null then 'cancel' end as request, false as recheck_waits
from children where holder = %(run_id)s and submit is not null;

-- name: cancel_unadmitted_child
-- If it is delayed, it is sent at once as `submit`.
with marked as (
    update children set cancel = %(detail)s,
        submit = case when due is null then submit else %(submit)s end,
        lane = case when due is null then lane else %(lane)s end,
        due = case when due is not null then now_us() end
    where holder = %(run_id)s and submit is not null
    returning id
), told as (insert into child_news (due, id) select now_us(), id from marked)
select true, wake_workers() from marked;

-- name: settle_overdue_children
-- A worker that has no room for a run does not look.
select share_scheduling(), settle_children()
where (select min(due) from child_news) <= now_us() - 1000000;

-- name: renew_child_cancels
-- A cancel can miss a run that is just being admitted, or is held.
with told as (
    insert into child_news (due, id)
    select now_us(), id from children c join live l on l.run_id = c.holder
    where cancel is not null and l.state <> 'held'
        and coalesce(l.request, '') not in ('cancel', 'force') and not has_other_events(c)
        and not exists (select from child_news where due <= now_us())
    returning id
)
select wake_workers() where exists (select from told);

-- name: idle_cancelled_children
select id, holder, cancel from children c join live l on l.run_id = c.holder
where cancel is not null and id > %(after)s and l.owner is null
    and (l.started_at is null or l.quarantine is not null) and not has_other_events(c)
order by id limit %(limit)s;

-- name: children_in_transit
select submit from children c
where submit is not null and due is null and not exists (select from runs where run_id = c.holder);

-- name: recover_children
insert into children (id, parent, root, run_id, holder, agent, lane, tenant, asked_at, awaited)
select id, parent, root, run_id, run_id, agent, lane, tenant, at, false
from json_to_recordset(%(children)s::json) c(
    id text, parent text, root text, run_id text, agent text, lane text, tenant text, at bigint
)
on conflict do nothing;

-- name: unanswered_children
select holder from children where answer is null and holder is not null;

-- name: settle_recovered_children
-- None is sent twice, and none is waited for that no store has.
with looked as (
    select id, exists (select from runs where run_id = c.holder)
        or exists (select from duplicates where run_id = c.holder) as known,
        due is null or holder = any (%(ended)s) as sent
    from children c where answer is null and refusal is null
), settled as (
    update children c set due = null
    from looked where looked.id = c.id and (known or sent)
    returning c.id, case when not known then holder end as lost
)
insert into child_news (due, id, ended) select now_us(), id, lost from settled;
