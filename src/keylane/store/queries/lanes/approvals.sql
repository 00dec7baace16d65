-- name: read_approvals_of_call
select token, decision, linked_run, exists (select from ended where run_id = w.linked_run)
from waits w where call = %(call)s order by opened_at desc;

-- name: read_tools_put_off
select distinct name from waits where call > %(prefix)s and call < %(prefix)s || '~';

-- name: follow_approval
select follow_approval(
    %(token)s, %(seen)s, %(decision)s, %(action)s, %(detail)s::json, %(linked)s, %(record)b
);

-- name: unfollowed_approvals
select * from waits
where call is not null and linked_run is null and token > %(after)s
    and (decision is not null or deadline <= (select now_us()))
    and not exists (select from erased_runs where run_id = waiter)
order by token limit %(limit)s;

-- name: count_open_approvals
select agent, count(*) from waits
where kind = 'approval' and decision is null and deadline > (select now_us()) group by agent;

-- name: recover_decision
update waits set decision = coalesce(decision, %(decision)s), linked_run = %(linked)s
where token = %(token)s and call is not null and linked_run is null;

-- name: absent_linked_runs
select linked_run from waits w
where call is not null and linked_run is not null
    and not exists (select from runs where run_id = w.linked_run);

-- name: forget_linked_runs
-- Housekeeping starts another for each that is `lost`. The others have ended, and left no record.
update waits set
    call = case when linked_run = any (%(lost)s) then call end,
    linked_run = case when linked_run <> all (%(lost)s) then linked_run end
where call is not null and linked_run = any (%(ids)s);

-- name: runs_with_open_approvals
select distinct run_id from waits where outlives and decision is null;

-- name: runs_with_kept_approvals
select run_id, token from waits where outlives and run_id = any (%(ids)s);

-- name: known_waits
select token from waits where token = any (%(tokens)s);
