-- name: introduce_deployment
with introduced as (
    insert into deployments values (%(deployment)s, now_us()) on conflict do nothing returning id
)
insert into deployed_agents (deployment, agent, slots, definition, terms)
select id, a.* from introduced,
    json_to_recordset(%(agents)s::json) a(agent text, slots integer, definition text, terms jsonb);

-- name: complete_definitions
-- For a deployment that 0.1.0 introduced, without what later releases add to a definition.
update deployed_agents d
set definition = left(d.definition, -1) || ',"code":' || (a.definition::json -> 'code')
    || ',"secret_schemas":' || (a.definition::json -> 'secret_schemas') || '}'
from json_to_recordset(%(agents)s::json) a(agent text, definition text)
where d.deployment = %(deployment)s and d.agent = a.agent and d.definition not like '%%"code":{%%';

-- name: register_worker
with registered as (
    insert into workers (deployment, name, renewed_at, expires_at)
    values (%(deployment)s, %(name)s, now_us(), now_us() + %(lease)s)
    returning id
)
insert into workers_following_renames select id from registered returning worker;

-- name: renew_lease
-- No row means that another worker has taken this one's runs.
update workers set renewed_at = now_us(), expires_at = now_us() + %(lease)s
where id = %(worker)s
returning renewed_at;

-- name: start_draining
with marked as (update workers set draining = true where id = %(worker)s returning id)
select wake_workers() from marked;

-- name: limit_lock_wait
select set_config('lock_timeout', %(milliseconds)s, false);

-- name: read_notifications
select run_id, batch, mail, request from live where owner = %(worker)s and mail > 0;

-- name: take_over_expired
select take_over_expired();

-- name: release_worker
select release_workers(array[%(worker)s::bigint]);

-- name: lose_worker
select lose_workers(array[%(worker)s::bigint], %(detail)s::jsonb);

-- name: commit_batch
-- A condition that names no column is evaluated first.
select *, case when claimed is null then owed_wakes() end from commit_batch(
    %s::bigint, %s::bigint, %s::integer, %s, %s, %s, %s::json, %s::json, %s::json, %s::json, %b,
    %s, %s, %b::bytea[]
)
where (select put_off_wakes());

-- name: commit_with_writes
select *, case when claimed is null then owed_wakes() end from commit_with_writes(
    %s::bigint, %s::bigint, %s::integer, %s, %s, %s, %s::json, %s::json, %s::json, %s::json, %b,
    %s, %s, %b::bytea[], %s::json, %b::bytea[], %b::text[], %b::text[], %b::text[]
)
where (select put_off_wakes());

-- name: send_wakes
select send_wakes(%(reasons)s::text[]);

-- name: quarantine_unclaimable
select quarantine_unclaimable(%s::bigint, %s::text[]);

-- name: apply_changes
select apply_changes(%s, %s, %s::json, %s::json, %s::json, %s::json, %b), wake_workers();

-- name: read_decision
-- Expiring here, under the row's lock, settles a race between a decision and the deadline.
update waits set decision = coalesce(decision, case when deadline <= now_us() then %(expired)s end)
where token = %(token)s
returning decision;

-- name: decided_waits
select * from decided_waits(%(run_id)s, %(tokens)s::text[]);

-- name: read_on
select * from journal_after(%(run_id)s, %(number)s::bigint, %(rows)s::integer);

-- name: take_place
select * from take_place(
    %(rate)s, %(most)s::integer, %(span)s::bigint, %(step)s, %(run_id)s, %(since)s::bigint,
    %(ahead)s::bigint, %(pausable)s
);

-- name: settle_place
select settle_place(%(rate)s, %(place)s::bigint, %(made)s);

-- name: leave_line
delete from limit_waiters where step = %(step)s;

-- name: pause_limit
select pause_limit(
    %(rate)s, %(most)s::integer, %(span)s::bigint, %(pause)s::bigint, %(patience)s::bigint
);

-- name: end_refusals
update limits set refusing_since = null where name = %(rate)s and refusing_since is not null;

-- name: call_waiters
select rate, look_at - now_us() from call_waiters(%(patience)s::bigint);

-- name: settle_late
-- The new owner may not have opened this wait yet. If not, it will find it decided.
with settled as (
    insert into waits select * from json_populate_record(null::waits, %(wait)s::json)
    where (select true from lock_scheduling())  -- a commit locks the run and its wait the other way
    on conflict (token) do update set decision = excluded.decision where waits.decision is null
    returning waiter
), reported as (
    -- An ended run has nobody else to correct its verdict.
    insert into outbox (parcel)
    select %(record)b from settled where not exists (select from live where run_id = waiter)
)
select deliver_mail(waiter) from settled;

-- name: read_journal
select body from journal where run_id = %(run_id)s order by n;

-- name: read_definition
select definition from deployed_agents
where deployment = %(deployment)s and agent = any (names_of(%(agent)s));

-- name: take_rechecks
-- A check only reads, so one that is lost with its worker can simply be asked for again.
delete from rechecks where run_id = any (array(
    select run_id from rechecks
    where agent in (
        select unnest(names_of(agent)) from deployed_agents where deployment = %(deployment)s
    )
    limit 100
))
returning run_id;

-- name: note_recheck
-- The new answer may change who resolves this run, and the one that it is linked from.
with earlier as (update ended set link_read = false where retried_as = %(run_id)s)
update ended set check_failed = %(failed)s, link_read = false where run_id = %(run_id)s
returning run_id;

-- name: open_flows
select open_flows();

-- name: close_flows
select close_flows();

-- name: read_flows
select flow from flows;

-- name: tidy_turns
select tidy_turns(%(flow)s);
