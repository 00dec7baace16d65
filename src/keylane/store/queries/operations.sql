-- name: resolve_ids
select id, coalesce(d.original, id) from unnest(%(ids)s::text[]) id
left join duplicates d on d.run_id = id
where exists (select from runs where run_id = coalesce(d.original, id));

-- name: read_run
select r.status, l.state, l.owner, l.quarantine, e.retried_as, e.resolved_by, l.started_at, l.request,
    l.turn, exists (select from rechecks c where c.run_id = r.run_id) as recheck_waits,
    (select nullif(h.run_id, l.run_id) from live h where h.lane = l.lane order by seq limit 1)
        as behind
from runs r left join live l using (run_id) left join ended e using (run_id)
where r.run_id = %(run_id)s;

-- name: read_controls
-- Only the start of each journal row is read: a note begins with its action.
select r.run_id, r.status, (
    select count(*) from journal j
    where j.run_id = r.run_id and left(j.body, 100) like any (%(notes)s)
) as actions
from runs r where r.run_id = any (%(ids)s);

-- name: read_ended_journals
-- Null for a run whose finish is pending.
select run_id, case when run_id not in (select run_id from pending_finishes)
    then array(select body from journal j where j.run_id = e.run_id order by n) end
from ended e where run_id = any (%(ids)s);

-- name: read_decisions
select token, detail, decision, linked_run from waits
where run_id = %(run_id)s or token = any (%(tokens)s);

-- name: read_secret_schemas
-- From the newest deployment in which the agent has any.
select definition from deployed_agents a join deployments d on d.id = a.deployment
where agent = any ((select names_of(%(agent)s))::text[]) and definition like '%%"secret_schemas":[{%%'
order by introduced_at desc limit 1;

-- name: now
select now_us();

-- name: end_idle_run
select end_idle_run(%s, %s, %s, %s, %s, %s::json, %s::json, %s::json, %s::json, %b);

-- name: request
select request_of_run(%(run_id)s, %(action)s, %(detail)s::json);

-- name: release_quarantine
select release_quarantine(%(run_id)s, %(rows)s, %(action)s, %(detail)s::json);

-- name: list_started
select run_id, quarantine is not null as quarantined,
    array(select body from journal j where j.run_id = l.run_id order by n) as bodies, agent
from live l where started_at is not null and run_id > %(after)s order by run_id limit %(limit)s;

-- name: count_unstarted
select agent, count(*) as runs, min(run_id) as run_id from live where started_at is null
group by agent;

-- name: link_run
with marked as (
    update ended set retried_as = %(retry)s where run_id = %(run_id)s and retried_as is null
        and (select count(*) from journal where run_id = %(run_id)s) = %(rows)s
    returning run_id
), submitted as (insert into outbox (parcel) select %(record)b from marked)
select true, add_note(run_id, %(action)s, %(detail)s::json), wake_workers() from marked;

-- name: ask_recheck
with kept as (select run_id, agent from ended where run_id = %(run_id)s for key share),
    asked as (insert into rechecks select * from kept on conflict do nothing)
select true, add_note(run_id, 'recheck', %(detail)s::json), wake_workers('mail') from kept;

-- name: note_not_checked
-- Only in answer to an operator's request.
select add_note(run_id, 'not_checked', '{}') from ended e
where run_id = %(run_id)s and exists (
    select from journal j where j.run_id = e.run_id and left(body, 100) like '%%"action" : "recheck"%%'
)
for key share;

-- name: withdraw_interrupt_by
select withdraw_interrupt(first.run_id) from live held, lateral (
    select run_id, request from live where lane = held.lane order by seq limit 1
) first
where held.run_id = %(run_id)s and split_part(first.request, ' ', 2) = held.run_id;
