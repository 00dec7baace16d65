-- name: has_table
select to_regclass(%(name)s) is not null;

-- name: count_runs
select count(*) filter (where ended_at is null) as open, count(ended_at) as ended,
    max(greatest(created_at, started_at, ended_at)) as latest
from runs;

-- name: any_lease
select exists (select from workers where expires_at > now_us());

-- name: allow_idle_transaction
-- Whole topics are read between two statements.
select set_config('idle_in_transaction_session_timeout', '0', true);

-- name: release_all_workers
select release_workers(array(select id from workers));

-- name: empty_outbox
delete from outbox returning id, parcel;

-- name: admissions_since
select (select body from journal j where j.run_id = r.run_id order by n limit 1)
from runs r where created_at >= %(since)s
union all
select admission from erased_runs where admission is not null and removed_at >= %(since)s;

-- name: read_journals
select id, array(select body from journal where run_id = id order by n)
from unnest(%(ids)s::text[]) id where exists (select from runs where run_id = id);

-- name: open_runs
select run_id, agent, lane, seq, state, created_at, started_at from live order by lane, seq;

-- name: held_runs
select run_id from live where run_id = any (%(ids)s) and state = 'held';

-- name: ended_runs
select run_id from ended where ended_at >= %(since)s
union select run_id from ended where run_id = any (%(ids)s);

-- name: runs_with_unknown_effects
select distinct run_id from waits where kind = 'effect' and decision is null;

-- name: decided_effects
select token, decision from waits where (kind = 'effect' or outlives) and decision is not null;

-- name: first_deployments
select agent, min(introduced_at) from deployed_agents join deployments on id = deployment
group by agent;

-- name: link_recovered
update ended set retried_as = %(retry)s where run_id = %(run_id)s and retried_as is null;

-- name: recheck_recovered
insert into rechecks values (%(run_id)s, %(agent)s) on conflict do nothing;

-- name: has_runs_without_event_ids
-- Those that 0.1.0 admitted, in a rolling upgrade too.
select exists (
    select from migrations upgrade, migrations first, runs
    where upgrade.version = 8 and first.version = 1 and upgrade.applied_at > first.applied_at
        and created_at < extract(epoch from upgrade.applied_at + interval '7 days') * 1000000
);

-- name: note_restore
insert into journal (run_id, body) select run_id, note('restored', %(detail)s::json) from live;

-- name: renumber_runs
with moves as (
    select m.*, l.seq as before from live l
    join json_to_recordset(%(moves)s::json) m(run_id text, seq bigint, state text) using (run_id)
), moved as (
    update live l set seq = m.seq, state = m.state from moves m where l.run_id = m.run_id
)
insert into journal (run_id, body)
select run_id, note('renumbered', json_build_object('seq', seq)) from moves where seq <> before;

-- name: set_positions
with wanted as (
    select * from unnest(%(partitions)s::integer[], %(offsets)s::bigint[]) w(partition, next_offset)
), removed as (
    delete from dispatch_positions where partition not in (select partition from wanted)
)
insert into dispatch_positions select * from wanted
on conflict (partition) do update set next_offset = excluded.next_offset;

-- name: copy_verdicts_anew
-- A copy that has stood still starts over: see `locate_verdicts`.
update verdict_position set copied_at = 0;

-- name: renew_identity
with lifted as (delete from refusals)
insert into environment (id, home, restored_at, results_since)
values (%(id)s, 'environment'::regclass, %(restored_at)s, %(results_since)s)
on conflict (only_row) do update set
    id = excluded.id, home = excluded.home, beat = 0, confirmed = 0, activity = '',
    restored_at = excluded.restored_at, results_since = excluded.results_since;

-- name: last_restore
select restored_at from environment;

-- name: results_since
select results_since from environment;

-- name: withdraw_interrupts
select withdraw_interrupt(run_id) from live where starts_with(request, 'restart ');

-- name: last_restarted_runs
-- Of each lane that has a held run.
select distinct on (lane) run_id from ended e
where status = 'cancelled' and lane in (select lane from live where state = 'held') and exists (
    select from journal j where j.run_id = e.run_id and body like '%%"restarted\_by":"%%'
)
order by lane, ended_at desc;
