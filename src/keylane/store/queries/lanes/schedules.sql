-- name: ticking_deployment
-- The active one, unless all its workers are dead.
select deployment from workers
where deployment = (select active_deployment()) and not draining and expires_at >= now_us() limit 1;

-- name: read_ticking
select now_us() as now, (select deployment from ({ticking_deployment}) own) as deployment,
    (select restored_at from environment) as restored_at;

-- name: tick_has_arrived
-- Of a row `t` of `sent_ticks`.
select exists (select from live where run_id = t.run_id offset 0)
    or exists (select from ended where run_id = t.run_id offset 0)
    or exists (select from duplicates where run_id = t.run_id offset 0);

-- name: read_schedules
select s.*, exists (select from paused_agents where agent = any (names_of(s.agent))) as paused,
    away.*
from schedules s, lateral (
    select min(at) filter (where sent_at < now_us() - %(arrival)s) as stalled_at,
        -- While the newest is on its way: the others that are, of those sent lately.
        case when bool_or(run_id = s.last_run_id) then
            count(*) filter (where sent_at > now_us() - %(probe)s) else 0
        end as in_flight,
        coalesce(bool_or(run_id = s.last_run_id) and bool_or(
            now_us() - sent_at between %(arrival)s and %(probe)s
        ), false) as blocked
    from sent_ticks t
    where (t.name, t.original) = (s.name, s.original) and not ({tick_has_arrived})
) away
order by name, agent;

-- name: last_introduction
select coalesce(max(introduced_at), 0) from deployments;

-- name: store_schedule
-- Adds, changes or, with no `row`, removes one. It stores nothing if that has been written since it
-- was read, or if the writer names a `deployment` that does not tick now.
with may as (
    select where %(deployment)s::text is null or %(deployment)s = ({ticking_deployment})
), given as (
    select r.* from may, json_populate_record(null::schedules, %(row)s::json) r
    where %(row)s::json is not null
), added as (
    insert into schedules select * from given where %(revision)s::bigint is null
    on conflict do nothing returning 1
), changed as (
    update schedules s set (
        name, agent, expression, timezone, catch_up, missed_after, next_at, last_at, last_run_id,
        skipped, alarm, alarm_at, revision
    ) = (
        g.name, g.agent, g.expression, g.timezone, g.catch_up, g.missed_after, g.next_at, g.last_at,
        g.last_run_id, g.skipped, g.alarm, g.alarm_at, greatest(g.revision, s.revision + 1)
    )
    from given g
    where (s.name, s.original, s.revision) = (%(name)s, %(original)s, %(revision)s) returning 1
), removed as (
    delete from schedules using may
    where (name, original, revision) = (%(name)s, %(original)s, %(revision)s)
        and %(row)s::json is null
    returning 1
), stored as (
    select from added union all select from changed union all select from removed
), shelved as (
    insert into shelved_schedules
    select name, original, expression, timezone, next_at, last_at, last_run_id, skipped,
        %(deployment)s, now_us()
    from stored, json_populate_record(null::schedules, %(shelve)s::json)
    where %(shelve)s::json is not null
    on conflict (name, original) do update set (
        expression, timezone, next_at, last_at, last_run_id, skipped, shelved_by, shelved_at
    ) = (
        excluded.expression, excluded.timezone, excluded.next_at, excluded.last_at,
        excluded.last_run_id, excluded.skipped, excluded.shelved_by, excluded.shelved_at
    )
), unshelved as (
    delete from shelved_schedules s using added, given g
    where (s.name, s.original) = (g.name, g.original) or s.shelved_at < ({last_introduction})
), noted as (
    insert into sent_ticks
    select t.run_id, g.name, g.original, t.at, now_us(), t.command from stored, given g,
        unnest(%(run_ids)s::text[], %(times)s::bigint[], %(commands)b::bytea[]) t(run_id, at, command)
), submitted as (
    insert into outbox (parcel) select %(record)b::bytea from stored
    where %(record)b::bytea is not null
)
select true from stored;

-- name: read_shelved
-- What an older deployment has put aside, unless another has been introduced since.
select next_at, last_at, last_run_id, skipped from shelved_schedules s
where (name, original, expression, timezone) = (%(name)s, %(original)s, %(expression)s, %(timezone)s)
    and shelved_at >= ({last_introduction})
    and (select introduced_at from deployments where id = s.shelved_by)
        < (select introduced_at from deployments where id = %(deployment)s);

-- name: forget_sent_ticks
delete from sent_ticks where run_id = any (array(
    select run_id from sent_ticks t where ({tick_has_arrived}) or sent_at < now_us() - %(retention)s
    for update skip locked
));

-- name: unarrived_ticks
select command from sent_ticks t where not ({tick_has_arrived}) order by at;

-- name: runs_since
select run_id from live where run_id >= %(first)s
union all
select run_id from ended where run_id >= %(first)s;

-- name: open_schedule_alarms
select body::json ->> 'run_id' from verdicts
where verdict = 'stuck' and not acknowledged and split_part(id, ' ', 2) = split_part(%(like)s, ' ', 2);

-- name: clear_sent_ticks
delete from sent_ticks;

-- name: clear_shelved
delete from shelved_schedules;

-- name: locate_schedules
select from schedules limit 0;
