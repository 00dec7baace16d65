-- name: read_positions
select partition, next_offset from dispatch_positions;

-- name: admit
select admit(%s::json, %s, %s, %s::json, %s::text[], %s::json, %s::json);

-- name: since_last_round
-- In seconds. No row means that the outbox is empty.
select abs(now_us() - last_value) / 1e6::float from outbox_clock where exists (select from outbox);

-- name: lock_outbox
-- One relay at a time, so that a run's receipts leave in order.
select pg_advisory_xact_lock(hashtext(current_schema()), 2), setval('outbox_clock', now_us());

-- name: take_parcels
delete from outbox where id = any (array(
    select id from (
        select id, sum(octet_length(parcel)) over (order by id) - octet_length(parcel) as before
        from (select id, parcel from outbox order by id limit 1000) oldest
    ) sized
    where before < 8000000
))
returning id, parcel;
