-- name: bloated_tables
-- Autovacuum looks once a minute, and a busy minute leaves these small tables mostly dead rows.
select relname from pg_stat_user_tables
where schemaname = current_schema() and relname in ('live', 'outbox', 'workers')
    and n_dead_tup > 20000 + n_live_tup / 5;

-- name: expired_runs
-- A run is kept while its effect is unknown, while its verdict needs a person, and while its retry
-- may refer to its artifacts.
-- The last column says whether it may have any: a lost worker can leave one unrecorded.
select run_id, exists (
    select from journal j
    where j.run_id = e.run_id and (body like '%%"$artifact"%%' or body like '%%"lease_lost"%%')
)
from ended e
where run_id > %(after)s and run_id < %(created_before)s and ended_at < %(before)s
    and not exists (select from waits w where w.run_id = e.run_id and decision is null)
    and not exists (
        select from verdicts v
        where v.id = e.run_id || ' ' || e.agent and needs_person(verdict, acknowledged) offset 0
    )
    -- Only the api role copies verdicts. Where none ever has, a failed check stands for one.
    and ((select offsets <> '{}' from verdict_position) or not exists (
        select from journal j where j.run_id = e.run_id and body like '%%"passed":false%%' offset 0
    ))
    and not exists (select from runs r where r.run_id = e.retried_as)
order by run_id limit %(limit)s;

-- name: delete_runs
with journals as (delete from journal where run_id = any (%(ids)s)),
    decided as (delete from waits where run_id = any (%(ids)s)),
    unread as (delete from signals where run_id = any (%(ids)s)),
    unchecked as (delete from rechecks where run_id = any (%(ids)s))
delete from ended where run_id = any (%(ids)s);

-- name: delete_duplicates
delete from duplicates where run_id = any (array(
    select run_id from duplicates where run_id < %(created_before)s limit %(limit)s
));

-- name: try_housekeeping_lock
select pg_try_advisory_lock(hashtext(current_schema()), 3);

-- name: quarantine_removed
with taken as (select id from quarantine_removed(%(agents)s::text[]) id), noted as (
    -- One that has not started is rightly still `queued`.
    insert into unreported_quarantines
    select run_id from live where run_id in (select id from taken) and started_at is not null
    on conflict do nothing
)
select count(*) from taken;

-- name: unreported_quarantines
select run_id from unreported_quarantines limit 1000;

-- name: report_quarantine
with reported as (delete from unreported_quarantines where run_id = %(run_id)s returning run_id)
insert into outbox (parcel)
select %(parcel)b::bytea from reported join live using (run_id)
where quarantine is not null and %(parcel)b::bytea is not null;

-- name: awaiting_slots
select agent, run_id, due from woken_runs where agent = any (%(agents)s) and due < %(before)s;
