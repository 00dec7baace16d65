-- How runs enter their lanes, get the key, and leave.
--
-- A lane's first row is its lock. Whoever removes a run, or moves one that it owns, takes that row
-- `for update`. An admit takes it `for key share`, which keeps it from ending but not from being
-- claimed. Admits of one lane are kept apart by its partition's position.

-- Lock the lanes of these runs, which a worker has, so that each is the first of its own.
create or replace function lock_own_lanes(ids text[]) returns void language plpgsql as $$
begin
    perform from (
        select run_id from unnest(ids) id,
            lateral (select run_id, lane from live where run_id = id offset 0) own
        order by lane offset 0
    ) sorted, lateral (select from live where run_id = sorted.run_id for update) locked;
end $$;

-- Lock a run, wherever it stands in its lane. A first row that ends meanwhile gives way to the next.
create or replace function lock_lane_of(run text) returns void language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set enable_sort = off as $$
begin
    perform from live where lane = (select lane from live where run_id = run)
    order by seq limit 1 for update;
    perform from live where run_id = run for update;
end $$;

-- Copy a stretch of the dispatch topic, unless another process has moved one of its positions.
create or replace function admit(
    positions json, run_ids text, bodies text, admitted json, released text[], dismissed json,
    repeated json
) returns boolean language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_hashjoin = off
set enable_mergejoin = off set jit = off set enable_sort = off
set plan_cache_mode = force_generic_plan as $$
declare
    moment bigint;
    lanes text[];
    any_flows boolean;
begin
    perform share_scheduling();
    -- Locks each position, a new one too.
    insert into dispatch_positions
    select * from json_to_recordset(positions) p(partition integer, expected bigint)
    order by partition
    on conflict (partition) do update set next_offset = 0 where false;
    if exists (
        select from json_to_recordset(positions) p(partition integer, expected bigint)
        join dispatch_positions stored using (partition)
        where stored.next_offset <> p.expected
    ) then
        return false;
    end if;
    update dispatch_positions stored set next_offset = p.next_offset
    from json_to_recordset(positions) p(partition integer, next_offset bigint)
    where stored.partition = p.partition;
    perform from (
        select lane collate "C" from json_to_recordset(admitted) a(lane text)
        union
        select known.lane from unnest(string_to_array(run_ids, ' ') || released) id,
            lateral (select lane from live where run_id = id offset 0) known
        order by 1 offset 0
    ) sorted, lateral (
        select from live where lane = sorted.lane order by seq limit 1 for key share
    ) locked;

    moment := now_us();
    any_flows := exists (select from flows);
    perform append_journal(run_ids, bodies);
    with added as (
        insert into live (
            run_id, agent, lane, seq, key, state, created_at, due, tenant, priority, turn
        )
        select run_id, agent, lane, seq, key, state, at, moment, tenant, coalesce(priority, 0),
            case when any_flows then turn_of(agent, tenant) end
        from json_to_recordset(admitted) a(
            run_id text, agent text, lane text, seq bigint, key text, state text, at bigint,
            tenant text, priority float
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
    if repeated is not null or exists (select from children where cancel is not null) then
        perform admit_children(admitted, released, repeated);
    end if;
    perform wake_workers();
    return true;
end $$;

-- `admit` for the intake, which wakes the workers once it has committed. If one of the runs that
-- are `collecting` its events has ended, it stores nothing and answers null.
create or replace procedure admit_then_wake(
    positions json, run_ids text, bodies text, admitted json, released text[], dismissed json,
    repeated json, collecting text[], inout stored boolean default null
) language plpgsql as $$
declare
    owed text[];
begin
    perform put_off_wakes();
    stored := admit(positions, run_ids, bodies, admitted, released, dismissed, repeated);
    if stored and not all_open(collecting) then
        rollback;
        stored := null;
        return;
    end if;
    perform hold_erased_runs();
    owed := owed_wakes();
    commit;
    perform wake_workers(reason) from unnest(owed) reason;
end $$;

create or replace function all_open(ids text[]) returns boolean language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
begin
    return not exists (
        select from unnest(ids) id where not exists (select from live where run_id = id offset 0)
    );
end $$;

-- Give each lane's key to its earliest run, if that run may have it.
create or replace function promote(lanes text[]) returns void language plpgsql as $$
declare
    moment bigint := now_us();
begin
    update live set state = 'ready', due = moment
    where run_id = any (array(
        select head.run_id from (select distinct unnest(lanes) as lane) l,
        lateral (select run_id, state from live where lane = l.lane order by seq limit 1) head
        where head.state = 'queued'
    ));
end $$;

-- End runs whose lanes are locked, and pass their keys on. A run that had its key was the first of
-- its lane, so the search for the next starts there. Before it lies every dead row that a long
-- transaction keeps.
create or replace function end_runs(endings json) returns void language plpgsql as $$
declare
    lanes text[];
    starts bigint[];
    moment bigint;
    ids text[];
begin
    with gone as (
        delete from live l using json_to_recordset(endings) e(
            run_id text, status text, at bigint, error text, check_failed boolean, used numeric[]
        )
        where l.run_id = e.run_id
        returning l.run_id, l.agent, l.lane, l.key, e.status, l.created_at, l.started_at, e.at,
            e.error, e.check_failed, l.seq, l.state, l.deployment, l.tenant, e.used
    ), kept as (
        insert into ended (
            run_id, agent, lane, key, status, created_at, started_at, ended_at, error, check_failed,
            deployment, cause, tenant, used
        )
        select run_id, agent, lane, key, status, created_at, started_at, at, error, check_failed,
            coalesce(deployment, ''), case when status = 'failed' then cause_of(error) end, tenant,
            used
        from gone
    )
    select array_agg(lane), array_agg(case when state not in ('queued', 'held') then seq end),
        array_agg(run_id)
    into lanes, starts, ids from gone;
    if exists (select from children) then
        perform note_family_ends(ids);
    end if;
    moment := now_us();
    update live set state = 'ready', due = moment
    where run_id = any (array(
        select head.run_id from unnest(lanes, starts) l(lane, start), lateral (
            select run_id, state from live
            where lane = l.lane and seq >= coalesce(l.start, -9223372036854775807)
            order by seq limit 1
        ) head
        where head.state = 'queued'
    ));
end $$;
