-- Copy a stretch of the dispatch topic, unless another process has moved one of its positions.
create function admit(
    positions json, run_ids text, bodies text, admitted json, released text[], dismissed json,
    repeated json
) returns boolean language plpgsql as $$
declare
    moment bigint;
    lanes text[];
begin
    perform lock_scheduling();
    if exists (
        select from json_to_recordset(positions) p(partition integer, expected bigint)
        join dispatch_positions stored using (partition)
        where stored.next_offset <> p.expected
    ) then
        return false;
    end if;
    insert into dispatch_positions
    select * from json_to_recordset(positions) p(partition integer, next_offset bigint)
    on conflict (partition) do update set next_offset = excluded.next_offset;

    moment := now_us();
    perform append_journal(run_ids, bodies);
    with added as (
        insert into live (run_id, agent, lane, seq, key, state, created_at, due)
        select *, moment from json_to_recordset(admitted) a(
            run_id text, agent text, lane text, seq bigint, key text, state text, at bigint
        )
        on conflict do nothing
        returning lane, state
    )
    select array_agg(lane) into lanes from added where state = 'queued';
    if released is not null then
        with freed as (
            update live set state = 'queued' where run_id = any (released) and state = 'held'
            returning lane
        )
        select lanes || array_agg(lane) into lanes from freed;
    end if;
    if dismissed is not null then
        perform end_runs(dismissed);
    end if;
    if lanes is not null then
        perform promote(lanes);
    end if;
    if repeated is not null then
        insert into duplicates
        select * from json_to_recordset(repeated) d(run_id text, "of" text) on conflict do nothing;
    end if;
    perform wake_workers();
    return true;
end $$;

call pin_plans('admit');
