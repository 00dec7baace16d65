-- How a worker takes runs. All of this happens under the scheduling lock.

-- Make the runs whose timer is due ready, a bounded number at a time. Returns the next timer.
create function wake_sleepers() returns bigint language plpgsql as $$
declare
    moment bigint := now_us();
begin
    update live set state = 'ready' where run_id = any (array(
        select run_id from live where state = 'waiting' and due <= moment order by due limit 2000
    ));
    return (select due from live where state = 'waiting' and due is not null order by due limit 1);
end $$;

-- `is true` and `is false` match the index's expression, where `= false` would be rewritten.
create view woken_runs as
    select * from live where state = 'ready' and quarantine is null and (started_at is null) is false;
create view fresh_runs as
    select * from live where state = 'ready' and quarantine is null and (started_at is null) is true;

-- Take up to `room` ready runs:
--   - within each agent's slots, and unless `greedy`, within this worker's share of them;
--   - runs that have started go first, and stay on their deployment while it has a worker;
--   - the others start only on the active deployment, and only if their agent is not paused.
-- `left_over` says that free slots and ready runs may remain for other workers.
create function claim(me workers, room integer, greedy boolean, out ids text[], out left_over boolean)
language plpgsql as $$
declare
    manned text[] := array(  -- each worker's deployment, the active one first
        select d.id from workers w join deployments d on d.id = w.deployment
        where not w.draining order by d.introduced_at desc
    );
    active boolean := me.deployment = manned[1];
    peers integer := cardinality(array_positions(manned, me.deployment));
    moment bigint := now_us();
    a record;
    free integer;  -- the agent's slots that nobody has, or is about to take
    quota integer;  -- how many of the agent's runs this worker may take now
    taken text[];
begin
    ids := '{}';
    left_over := false;
    -- `offset 0` keeps each `exists` a probe for one agent, never a scan for all of them.
    for a in
        select mine.agent, used.*,
            coalesce(
                (select slots from deployed_agents where deployment = manned[1] and agent = mine.agent),
                mine.slots
            ) as slots,
            exists (select from woken_runs where agent = mine.agent offset 0) as any_woken,
            exists (select from paused_agents where agent = mine.agent) as paused
        from deployed_agents mine, lateral (
            select count(*) as used, count(*) filter (where owner = me.id) as used_here
            from live where agent = mine.agent and state = 'running' and owner is not null
        ) used
        where mine.deployment = me.deployment and exists (
            select from live where agent = mine.agent and state = 'ready' and quarantine is null
            offset 0
        )
        order by random()
    loop
        free := a.slots - a.used;
        continue when free <= 0;
        quota := least(free, room - cardinality(ids));
        if not greedy then
            quota := least(quota, ceil(a.slots::float / greatest(peers, 1)) - a.used_here);
        end if;
        quota := greatest(quota, 0);

        taken := '{}';
        if a.any_woken then
            -- One that belongs to another deployment keeps a slot free until its worker comes.
            select coalesce(array_agg(run_id) filter (
                where deployment = me.deployment or (active and deployment <> all (manned))
            ), '{}'), free - count(*)
            into taken, free
            from (
                select * from woken_runs where agent = a.agent order by due, run_id limit free
            ) first;
        end if;
        if active and not a.paused then
            taken := taken || array(
                select run_id from fresh_runs where agent = a.agent
                order by due, run_id limit least(free, quota + 1)
            );
        end if;
        left_over := left_over or cardinality(taken) > quota or peers < cardinality(manned);
        ids := ids || taken[:quota];
    end loop;

    if cardinality(ids) > 0 then
        update live set state = 'running', owner = me.id, batch = me.batch, mail = 0,
            request = nullif(request, 'recover'), deployment = me.deployment,
            started_at = coalesce(started_at, moment)
        where run_id = any (ids);
    end if;
end $$;

-- A worker's group commit: store its changes, then claim. The first row returned has no run id and
-- says when to ask again; the others are the claimed runs, with their journals.
--
-- A busy key would pay two commits a run, one to claim it and one for its attempt. So a small claim
-- also shows each run's successor, whose attempt the worker sends along with the run's end.
create function commit_batch(
    worker bigint, number bigint, room integer, greedy boolean,
    run_ids text, checkpoints text, opened json, closed json, moves json, endings json,
    outgoing bytea, successors text, attempts text, receipts bytea[]
) returns table (claimed text, bodies text, successor text, next_due bigint, left_over boolean)
language plpgsql as $$
declare
    moved boolean := coalesce(moves, endings) is not null;
    me workers;
    taken record;
    ids text[];
begin
    if moved or room > 0 or coalesce(opened, closed) is not null then
        perform lock_scheduling();
    end if;
    update workers set batch = number where id = worker and batch < number returning * into me;
    if found then
        perform apply_changes(run_ids, checkpoints, opened, closed, moves, endings, outgoing);
        if moved or room > 0 then
            select due into next_due from live
            where state = 'waiting' and due is not null order by due limit 1;
            if next_due <= now_us() then
                next_due := wake_sleepers();
                moved := true;
            end if;
            taken := claim(me, room, greedy);
            ids := taken.ids;
            left_over := taken.left_over;
            if successors is not null then
                with begun as (
                    select * from unnest(
                        string_to_array(successors, ' '), string_to_array(attempts, E'\x1e'), receipts
                    ) s(id, body, parcel)
                    where id = any (ids) and (select count(*) from journal where run_id = id) = 1
                ), stored as (
                    insert into journal (run_id, body) select id, body from begun
                )
                insert into outbox (parcel) select parcel from begun;
            end if;
            if moved and left_over and exists (select from workers where id <> worker) then
                perform wake_workers();
            end if;
        end if;
    elsif exists (select from workers where id = worker) then
        -- This batch was committed before, and its answer was lost.
        ids := array(select run_id from live where owner = worker and batch = number);
    else
        raise exception 'the lease of worker % was taken over', worker using errcode = 'KL001';
    end if;
    return next;
    return query
        select id, (select string_agg(body, E'\x1e' order by n) from journal where run_id = id),
            case when cardinality(ids) <= 8 then (
                select case when octet_length(body) < 16384 then body end from journal
                where run_id = (
                    select behind.run_id from live own, lateral (
                        select run_id, state from live where lane = own.lane and seq > own.seq
                        order by seq limit 1
                    ) behind
                    where own.run_id = id and behind.state = 'queued'
                )
                order by n limit 1
            ) end,
            null::bigint, null::boolean
        from unnest(ids) id;
end $$;

call pin_plans('commit_batch');
