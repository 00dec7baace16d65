-- name: read_identity
select id, beat, confirmed, home <> 'environment'::regclass,
    server_started_at is not distinct from pg_postmaster_start_time(),
    activity <> journal_activity() or confirmed < beat
from environment;

-- name: adopt_identity
insert into environment (id, home) values (%(id)s, 'environment'::regclass) on conflict do nothing;

-- name: mark_checked
update environment set server_started_at = pg_postmaster_start_time() where id = %(id)s;

-- name: next_beat
update environment set beat = beat + 1, activity = journal_activity()
where id = %(id)s and beat = %(beat)s
returning beat;

-- name: confirm_beat
update environment set confirmed = greatest(confirmed, %(beat)s) where id = %(id)s;

-- name: read_refusal
select reason from refusals where id = %(id)s;

-- name: store_refusal
insert into refusals values (%(id)s, %(reason)s) on conflict do nothing;

-- name: oldest_open_run
-- Or the oldest signal that is kept, or that an open run has.
select least(
    (select created_at from live order by run_id limit 1),
    (select min(at) from key_signals where state = 'kept'),
    (select min(at) from key_signals join live using (run_id))
);

-- name: oldest_run
select min(created_at) from (
    (select created_at from live order by run_id limit 1)
    union all (select created_at from ended order by run_id limit 1)
) oldest;

-- name: known_runs
select id from unnest(%(ids)s::text[]) id
where exists (select from runs where run_id = id) or exists (select from duplicates where run_id = id)
    or exists (select from erased_runs where run_id = id and removed_at is not null);
