-- name: bloated_tables
-- Autovacuum looks once a minute, and a busy minute leaves these small tables mostly dead rows.
select relname from pg_stat_user_tables
where schemaname = current_schema()
    and relname in (
        'live', 'outbox', 'workers', 'shares', 'flows', 'turns', 'stale_turns', 'rates',
        'rate_spends', 'limits', 'limit_places', 'limit_waiters', 'limit_turns',
        'child_news'
    )
    and n_dead_tup > 20000 + n_live_tup / 5;

-- name: open_transactions
-- Whatever holds back the removal of this database's dead rows: a write in any database, a snapshot
-- in this one, a standby's feedback, a prepared transaction, or a replication slot.
-- Its query may hold a secret, and is left out.
select concat_ws(' ', a.pid, coalesce(l.virtualxid, backend_xmin::text)) as id,
    coalesce(date_part('epoch', clock_timestamp() - xact_start), 0) as seconds,
    case when datname is null then 'standby' else 'session' end as kind,
    a.pid, usename::text as role, datname::text as database, application_name as name
from pg_stat_activity a
left join pg_locks l on l.pid = a.pid and l.virtualxid = l.virtualtransaction
where a.pid <> pg_backend_pid() and a.pid not in (select pid from pg_stat_progress_vacuum) and (
    backend_xid is not null
    or (backend_xmin is not null and datname = current_database())
    or (datname is null and age(backend_xmin) > 0)
)
union all
select 'prepared ' || transaction, date_part('epoch', clock_timestamp() - prepared),
    'prepared transaction', null, owner, database, gid
from pg_prepared_xacts
union all
select concat_ws(' ', slot_name, xmin), 0, 'replication slot', active_pid, null, database, slot_name
from pg_replication_slots where age(xmin) > 0;

-- name: expired_runs
-- A run is kept while its effect is unknown, while its verdict needs a person, and while its retry
-- or the run that restarted it may refer to its artifacts.
-- A child is kept while a parent that awaited it is, since a retry would ask for it again, and a parent
-- while a child of its own is open.
-- One that asked for an approval is kept while that is open, and until its linked run has gone.
-- Only the api role copies verdicts. Where none ever has, a failed check stands for one, and the last
-- column says that only the run's journal knows.
with copy as (select offsets <> '{}' as has_verdicts from verdict_position)
select run_id, check_failed is null and resolved_by is null and not (select has_verdicts from copy)
from ended e
where run_id > %(after)s and run_id < %(created_before)s and ended_at < %(before)s
    and not exists (
        select from waits w where w.run_id = e.run_id and (decision is null or call is not null)
    )
    and not exists (
        select from verdicts v
        where v.id = e.run_id || ' ' || e.agent and needs_person(verdict, acknowledged) offset 0
    )
    and (check_failed is not true or resolved_by is not null or (select has_verdicts from copy))
    and not exists (select from runs r where r.run_id = e.retried_as)
    and not exists (select from runs r where r.run_id = e.restarted_as)
    and not exists (select from children where holder = e.run_id and queues is not null offset 0)
    and not exists (
        select from children c where parent = e.run_id
            and (submit is not null or exists (select from live where run_id = c.holder offset 0))
        offset 0
    )
order by run_id limit %(limit)s;

-- name: note_failed_checks
update ended set check_failed = true where run_id = any (%(ids)s) and check_failed is null;

-- name: delete_runs
with journals as (delete from journal where run_id = any (%(ids)s)),
    decided as (delete from waits where run_id = any (%(ids)s)),
    followed as (
        update waits set call = null
        where call is not null and linked_run = any (%(ids)s) and run_id <> all (%(ids)s)
    ),
    unread as (delete from signals where run_id = any (%(ids)s)),
    links as (delete from children where parent = any (%(ids)s)),
    origins as (delete from child_origins where run_id = any (%(ids)s) or origin = any (%(ids)s)),
    unchecked as (delete from rechecks where run_id = any (%(ids)s))
delete from ended where run_id = any (%(ids)s);

-- name: delete_duplicates
delete from duplicates where run_id = any (array(
    select run_id from duplicates where run_id < %(created_before)s limit %(limit)s
));

-- name: prune_deployments
-- For each set of agents, the first, the newest and the one that ran last stay. They tell a recovery
-- since when an agent exists, a sender that it was removed, and `renamed_from` its latest name.
-- An open run is checked against the plan that it last ran on, which only its journal names. So
-- whatever had a worker since the oldest open run started stays too.
with ranked as (
    select id, coalesce(left_at, introduced_at) as used_at,
        row_number() over (partition by agents order by introduced_at) as from_first,
        row_number() over (partition by agents order by introduced_at desc) as from_last,
        row_number() over (
            partition by agents order by left_at desc nulls last, introduced_at desc
        ) as by_departure
    from deployments d, lateral (
        select array_agg(agent order by agent) as agents from deployed_agents where deployment = d.id
    ) own
), unused as materialized (
    select * from ranked
    where from_first > 1 and from_last > 1 and by_departure > 1 and used_at < %(before)s
        and not exists (select from workers where deployment = ranked.id)
)
delete from deployments where id in (
    select id from unused where (used_at >= (select min(started_at) from live)) is not true
);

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
select %(record)b::bytea from reported join live using (run_id)
where quarantine is not null and %(record)b::bytea is not null;

-- name: sweep_rates
select sweep_rates(%(after)s, 100);

-- name: sweep_limits
select sweep_limits(%(after)s, 100);

-- name: count_rate_waiters
select name, count(*) from limit_waiters w
where exists (select from live where run_id = w.run_id) group by name;

-- name: awaiting_slots
select agent, run_id, due from woken_runs
where due < %(before)s and agent = any (array(
    select unnest(names_of(agent)) from deployed_agents join workers using (deployment)
    where expires_at >= now_us()
    intersect select unnest(%(agents)s::text[])
));

-- name: awaiting_tenants_slots
with woken as materialized (
    select agent, run_id, due, turn from live
    where state = 'ready' and quarantine is null and (started_at is null) is false
        and agent = any (%(agents)s) and due < %(before)s and turn is not null
), capped as materialized (
    select * from (select distinct agent, turn from woken) tenants
    where (start_hold(agent, turn, false)).reason is not null
)
select agent, run_id, due from woken join capped using (agent, turn);

-- name: deserted_agents
-- Every name of the agents whose last lease has run out, and when it did. A worker that stopped
-- leaves a lease's time for its successor.
with attended as (
    select id, greatest(
        0, left_at + %(lease)s, (select max(expires_at) from workers where deployment = d.id)
    ) as until
    from deployments d
), agents as materialized (
    select agent, max(until) as until from deployed_agents join attended on id = deployment
    group by agent
)
select name, max(until) as since from agents, unnest(names_of(agent)) name
group by name having max(until) < %(at)s;

-- name: unattended_runs
-- Started runs that should be going on: those of a worker whose lease has run out, and those that
-- became ready, or whose timer came due, in a span of time. Each branch has its own index.
select agent, run_id from live
where %(since)s = 0 and agent = any (%(agents)s) and owner is not null and quarantine is null
    and owner in (select id from workers where expires_at < %(at)s)
union all
select agent, run_id from woken_runs
where agent = any (%(agents)s) and due >= %(since)s and due < %(until)s
union all
select agent, run_id from live
where state = 'waiting' and due >= %(since)s and due < %(until)s
    and agent = any (%(agents)s) and quarantine is null;
