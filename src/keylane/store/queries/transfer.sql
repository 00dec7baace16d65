-- name: read_positions
select partition, next_offset from dispatch_positions;

-- name: admit
select admit(%s::json, %s, %s, %s::json, %s::text[], %s::json, %s::json), hold_erased_runs();

-- name: admit_then_wake
call admit_then_wake(%s::json, %s, %s, %s::json, %s::text[], %s::json, %s::json, %s::text[]);

-- name: since_last_round
-- In seconds. No row means that the outbox is empty.
select abs(now_us() - last_value) / 1e6::float from outbox_clock where exists (select from outbox);

-- name: lock_outbox
-- One relay at a time, so that a run's receipts leave in order.
select pg_advisory_xact_lock(hashtext(current_schema()), 2), setval('outbox_clock', now_us()),
    exists (select from erased_runs);

-- name: oldest_parcels
select * from oldest_parcels(%s::text[]);

-- name: settle_parcels
select settle_parcels(%s::bigint[], %s::bigint[], %s::bigint[]);

-- name: interrupt_run
select interrupt_run(%(run_id)s, %(by)s);

-- name: read_unless_erased
select body from journal
where run_id = %(run_id)s and not exists (select from erased_runs where run_id = %(run_id)s)
order by n;

-- name: link_restarted
-- A signal can come between a worker's decision to make way and its commit.
with handed_over as (update signals set run_id = %(successor)s where run_id = %(run_id)s)
update ended set restarted_as = %(successor)s where run_id = %(run_id)s;
