-- How a worker takes runs. Any number do so at once, and each skips what another has locked.

-- Take up to `room` ready runs, and no more than fit one answer:
--   - within each agent's slots, and unless `greedy`, within an even part of them;
--   - runs that have started go first, and stay on their deployment while it has a worker;
--   - the others start only on the active deployment, and only if their agent is not paused.
-- An agent's runs may bear any of its names, and its slots and its pause cover them all.
-- An agent with `terms` has limits and an order of its own: see turns.sql.
-- `left_over` says that free slots and ready runs may remain for other workers.
create or replace function claim(
    me workers, room integer, greedy boolean, out ids text[], out left_over boolean
) language plpgsql as $$
declare
    live_deployments text[] := array(  -- each worker's deployment, the active one first
        select d.id from workers w join deployments d on d.id = w.deployment
        where not w.draining order by d.introduced_at desc
    );
    active boolean := me.deployment = live_deployments[1];
    peers integer := cardinality(array_positions(live_deployments, me.deployment));
    moment bigint := now_us();
    a record;
    free integer;  -- the agent's slots that nobody has, or is about to take
    quota integer;  -- how many of the agent's runs this worker may take now
    may_start boolean;
    reserved record;
    woken integer;  -- how many of the runs that go first are for this worker
    fresh integer;
    taken text[];
    begun text[] := '{}';  -- taken in turn, and already started
    turn record;
begin
    ids := '{}';
    left_over := false;
    -- `offset 0` keeps each `exists` a probe for one agent, never a scan for all of them.
    for a in
        select mine.agent, known.*, used.*, coalesce(latest.slots, mine.slots) as slots,
            case when latest.slots is null then mine.terms else latest.terms end as terms,
            exists (select from woken_runs where agent = any (known.runnable) offset 0)
                as any_woken,
            exists (select from paused_agents where agent = any (known.names)) as paused
        from deployed_agents mine, lateral (
            select names, case
                when cardinality(names) = 1
                    or exists (select from workers_following_renames where worker = me.id)
                then names else array[mine.agent]
            end as runnable
            from (
                select case
                    when exists (select from renamed_agents) then names_of(mine.agent)
                    else array[mine.agent]
                end as names offset 0
            ) own
            offset 0
        ) known, lateral (
            select coalesce(sum(used), 0)::integer as used,
                coalesce(sum(used) filter (where worker = me.id), 0)::integer as used_here,
                coalesce(sum(held) filter (where worker <> me.id), 0)::integer as held_by_others
            from slots_by_worker(known.names)
        ) used left join lateral (
            select slots, terms from deployed_agents
            where deployment = live_deployments[1] and agent = any (known.names) limit 1
        ) latest on true
        where mine.deployment = me.deployment and exists (
            select from live
            where agent = any (known.runnable) and state = 'ready' and quarantine is null offset 0
        )
        order by random()
    loop
        free := a.slots - a.used;
        continue when free <= 0;
        quota := least(free, room - cardinality(ids) - cardinality(begun));
        if not greedy then
            quota := least(quota, ceil(a.slots::float / greatest(peers, 1)) - a.used_here);
        end if;
        may_start := active and not a.paused;
        quota := case when may_start or a.any_woken then greatest(quota, 0) else 0 end;
        left_over := left_over or peers < cardinality(live_deployments);
        woken := 0;
        if a.any_woken and a.terms is null then
            -- One that belongs to another deployment, or rests elsewhere, keeps a slot free for that.
            select count(*) filter (where own), free - count(*) filter (where own is not true)
            into woken, free
            from (
                select (
                    deployment = me.deployment or active and deployment <> all (live_deployments)
                ) and (keeper is null or not is_left_to(keeper, me.id, due, moment))
                from unnest(a.runnable) name, lateral (
                    select run_id, due, deployment, keeper from woken_runs where agent = name
                    order by due, run_id limit free
                ) next
                order by due, run_id limit free
            ) first(own);
            left_over := left_over or woken > quota;
            quota := least(quota, case when may_start then free else woken end);
        end if;
        if quota > 0 then
            reserved := reserve_slots(
                me.id, a.agent, a.names, a.slots,
                a.slots / greatest(cardinality(live_deployments), 1), a.used_here,
                a.held_by_others, quota
            );
            quota := reserved.granted;
            left_over := left_over or reserved.hindered;
        end if;

        if a.terms is not null then
            turn := take_turns(
                me, live_deployments, a.agent, a.runnable, a.terms, may_start, free, quota, begun
            );
            begun := begun || turn.ids;
            left_over := left_over or turn.left_over;
            continue;
        end if;

        taken := '{}';
        if woken > 0 then
            taken := array(
                select run_id from unnest(a.runnable) name, lateral (
                    select run_id, due from woken_runs where agent = name and (
                        deployment = me.deployment or active and deployment <> all (live_deployments)
                    ) and (keeper is null or not is_left_to(keeper, me.id, due, moment))
                    order by due, run_id limit least(woken, quota) for no key update skip locked
                ) next
                order by due, run_id limit least(woken, quota)
            );
        end if;
        if may_start then
            fresh := quota - cardinality(taken);
            taken := taken || array(
                select run_id from unnest(a.runnable) name, lateral (
                    select run_id, due from fresh_runs where agent = name
                    order by due, run_id limit fresh for no key update skip locked
                ) next
                order by due, run_id limit fresh
            );
            if quota < free and cardinality(taken) = quota and not left_over then
                left_over := exists (
                    select from fresh_runs where agent = any (a.runnable) offset fresh
                );
            end if;
        end if;
        ids := ids || taken;
    end loop;

    if cardinality(ids) > 0 and cardinality(begun || ids) > 1
        and bytes_to_send(me.id, begun || ids) > max_claim_bytes()
    then
        taken := (within_claim_bytes(begun || ids))[cardinality(begun) + 1:];
        left_over := left_over or cardinality(taken) < cardinality(ids);
        ids := taken;
    end if;
    if cardinality(ids) > 0 then
        perform start_runs(me, ids, moment);
    end if;
    ids := begun || ids;
end $$;

create or replace function start_runs(me workers, ids text[], moment bigint)
returns void language plpgsql as $$
begin
    update live set state = 'running', owner = me.id, batch = me.batch, mail = 0,
        request = nullif(request, 'recover'), deployment = me.deployment,
        started_at = coalesce(started_at, moment), keeper = case when keeper = me.id then keeper end
    where run_id = any (ids);
end $$;

create or replace function max_claim_bytes() returns bigint language sql immutable as $$
    select 32::bigint * 1024 * 1024
$$;

-- The first of these runs whose journals together fit one answer, and always at least one.
create or replace function within_claim_bytes(ids text[]) returns text[] language plpgsql as $$
begin
    if journal_bytes(ids) <= max_claim_bytes() then
        return ids;
    end if;
    return ids[:(
        select greatest(count(*), 1) from (
            select sum((select sum(octet_length(body)) from journal where run_id = id))
                over (order by place) as bytes
            from unnest(ids) with ordinality claimed(id, place)
        ) sized
        where coalesce(bytes, 0) <= max_claim_bytes()
    )];
end $$;

-- Make the runs whose timer is due ready, a bounded number at a time. Returns the next timer.
create or replace function wake_sleepers() returns bigint language plpgsql as $$
declare
    moment bigint := now_us();
begin
    update live set state = 'ready' where run_id = any (array(
        select run_id from live where state = 'waiting' and due <= moment order by due limit 2000
        for no key update skip locked
    ));
    return (select due from live where state = 'waiting' and due is not null order by due limit 1);
end $$;

-- For a worker whose claim was refused. Each run that it might have taken is claimed and read
-- alone, and that is undone. Returns those for which it failed, which are now quarantined.
create or replace function quarantine_unclaimable(worker bigint, transient text[])
returns setof text language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_hashjoin = off
set enable_mergejoin = off set jit = off set enable_sort = off
set plan_cache_mode = force_generic_plan as $$
declare
    run text;
    reasons json;
begin
    perform lock_scheduling();
    for run in
        select next.run_id from workers w join deployed_agents a using (deployment),
        unnest(names_of(a.agent)) known(name), lateral (
            (select run_id from woken_runs where agent = known.name order by due, run_id limit 1000)
            union all
            (select run_id from fresh_runs where agent = known.name order by due, run_id limit 250)
            union all
            select * from first_in_turn(a.agent) where known.name = a.agent and a.terms is not null
        ) next
        where w.id = worker
    loop
        begin
            update live set state = 'running', owner = worker, started_at = now_us()
            where run_id = run;
            perform string_agg(body, E'\x1e' order by n) from journal where run_id = run;
            raise exception using errcode = 'KL100';
        exception
            when sqlstate 'KL100' then
                null;
            when others then
                if exists (select from unnest(transient) prefix where starts_with(sqlstate, prefix))
                then
                    raise;
                end if;
                reasons := json_build_array('PostgreSQL refused its claim: ' || sqlerrm);
                update live set quarantine = reasons::text where run_id = run;
                return next run;
        end;
    end loop;
end $$;
