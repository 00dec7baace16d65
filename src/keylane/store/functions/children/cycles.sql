-- Refuses an awaited child that could never end. `testing/cycles.py` is the sandbox's twin.
--
-- A started run is the first of its lane, so a parent waits for the first run of each lane in which
-- it awaits a child. Only a new wait can close a cycle of those, and one lock puts all new waits in
-- an order. A wait counts once it has passed, which `queues` records.

create or replace function first_of_lane(wanted text) returns text language plpgsql stable as $$
begin
    return (select run_id from live where lane = wanted collate "C" order by seq limit 1);
end $$;

-- A child that its busy lane will drop waits for nobody.
create or replace function is_to_come(c children) returns boolean language plpgsql stable as $$
begin
    return not exists (select from ended where run_id = c.holder)
        and (c.queues or coalesce(first_of_lane(c.lane), c.holder) = c.holder);
end $$;

-- The waits that count. Each reader asks for the order of its index, or a plan that was made for an
-- empty table could read the whole of another.
create or replace function open_awaits() returns setof children language sql stable as $$
    select * from children c
    where awaited and answer is null and queues is not null and is_to_come(c)
$$;

-- Up to `most` of the lanes in which a run awaits children. It steps over those that share one.
create or replace function lanes_awaited_by(run text, most integer)
returns setof text language plpgsql stable as $$
declare
    last text collate "C" := '';
begin
    for n in 1..most loop
        select lane into last from open_awaits()
        where parent = run collate "C" and lane > last order by lane limit 1;
        exit when not found;
        return next last;
    end loop;
end $$;

-- Up to `most` of the runs that await children in this run's lane, if it is the first there.
create or replace function parents_behind(run text, most integer)
returns setof text language plpgsql stable as $$
declare
    own text collate "C" := (select lane from live where run_id = run collate "C");
    last text collate "C" := '';
begin
    for n in 1..case when first_of_lane(own) = run collate "C" then most else 0 end loop
        select parent into last from open_awaits()
        where lane collate "POSIX" = own and parent collate "POSIX" > last
        order by parent collate "POSIX" limit 1;
        exit when not found;
        return next last;
    end loop;
end $$;

-- Whether a child cannot end without one of an agent's slots, or of those of its tenant `whose`.
create or replace function needs_slot(c children, names text[], whose text)
returns boolean language plpgsql stable as $$
begin
    return c.agent = any (names)
        and not exists (select from live where run_id = c.holder and state = 'running')
        and (whose is null or coalesce(c.tenant, '') = whose or exists (
            select from live ahead
            where lane = c.lane and state <> 'running' and coalesce(tenant, '') = whose and seq < (
                select coalesce(min(seq), 9223372036854775807) from live where run_id = c.holder
            )
        ));
end $$;

-- Up to `most` of the runs that await such a child. With `only`, just that run if it does.
create or replace function parents_needing(names text[], whose text, most integer, "only" text)
returns setof text language plpgsql stable as $$
declare
    name text collate "C";
    last text collate "C";
begin
    foreach name in array names loop
        if "only" is not null then
            return query select parent from open_awaits() c
            where agent collate "POSIX" = name and parent collate "POSIX" between "only" and "only"
                and needs_slot(c, names, whose)
            order by parent collate "POSIX" limit 1;
            continue;
        end if;
        last := '';
        for n in 1..most loop
            select parent into last from open_awaits() c
            where agent collate "POSIX" = name and parent collate "POSIX" > last
                and needs_slot(c, names, whose)
            order by parent collate "POSIX" limit 1;
            exit when not found;
            return next last;
        end loop;
    end loop;
end $$;

-- The runs that these wait for, or with `upward` those that wait for these, each with the run from
-- which it was reached. It gives up after `most` steps, and then `whole` is false.
create or replace function spread(
    seeds text[], upward boolean, most integer, out runs text[], out vias text[], out whole boolean
) language plpgsql stable as $$
declare
    latest text[] := seeds;
    reached text[];
    sources text[];
begin
    runs := seeds;
    vias := array_fill(null::text, array[cardinality(seeds)]);
    most := most - cardinality(seeds);
    while most > 0 and cardinality(latest) > 0 loop
        select array_agg(next), array_agg(run) into reached, sources from (
            select run, next from unnest(latest) run, lateral (
                select parents_behind(run, most) where upward
                union all
                select first_of_lane(lane) from lanes_awaited_by(run, most) lane where not upward
            ) step(next)
            limit most
        ) steps;
        most := most - coalesce(cardinality(reached), 0);
        select coalesce(array_agg(run), '{}'), array_agg(via) into latest, sources from (
            select run, min(via) as via
            from rows from (unnest(reached || runs), unnest(sources)) step(run, via)
            where run is not null group by run having count(via) = count(*)
        ) fresh;
        runs := runs || latest;
        vias := vias || sources;
    end loop;
    whole := most > 0;
end $$;

-- The runs through which `start` waits for `goal`, or for a run that awaits a child that needs one
-- of these slots. Null if it does not. It searches from both ends, so the smaller side sets the cost.
create or replace function chain_of_waits(start text, goal text, names text[], whose text)
returns text[] language plpgsql stable as $$
declare
    most integer := 16;
    upward boolean := false;
    seen record;
    met text;
    chain text[];
begin
    while start is not null loop
        if upward then
            seen := spread(case
                when goal is null then array(select parents_needing(names, whose, most, null))
                else array[goal]
            end, true, most);
            met := (select run from unnest(seen.runs) run where run = start limit 1);
            most := most * 4;
        else
            seen := spread(array[start], false, most);
            met := (
                select run from unnest(seen.runs) run where run = goal
                    or goal is null and exists (select from parents_needing(names, whose, 1, run))
                limit 1
            );
        end if;
        while met is not null loop
            chain := case when upward then chain || met else met || chain end;
            met := seen.vias[array_position(seen.runs, met)];
        end loop;
        exit when chain is not null or seen.whole;
        upward := not upward;
    end loop;
    return chain;
end $$;

-- The children for which a call waits, so that their parents are *keepers* of a slot.
create or replace function awaited_by_calls() returns children[] language plpgsql stable as $$
begin
    return array(
        select c from open_awaits() c
        where kept_slot is not null and kept_slot = (
            select array[owner, batch] from live where run_id = c.parent and state = 'running'
        )
        order by kept_slot
    );
end $$;

-- Their parents, and perhaps a few more. It steps over the children that share one.
create or replace function possible_keepers() returns setof text language plpgsql stable as $$
declare
    slot bigint[] := '{}';
    run text collate "C" := '';
begin
    loop
        select kept_slot, parent into slot, run from children
        where awaited and answer is null and queues is not null and kept_slot is not null
            and (kept_slot, parent) > (slot, run)
        order by kept_slot, parent limit 1;
        exit when not found;
        return query select run_id::text from live
        where run_id = run and state = 'running' and array[owner, batch] = slot;
    end loop;
end $$;

-- The agents, and the tenants `whose`, all of whose slots these runs have.
create or replace function used_up_by(keepers text[])
returns table (name text, names text[], whose text, cap integer, runs text[])
language sql stable as $$
    select name, names_of(name), whose, cap, runs from (
        select min(agent) as name, whose, min(deployment) as own, array_agg(run_id) as runs
        from live, lateral (values (null), (coalesce(tenant, ''))) pools(whose)
        where run_id = any (keepers)
        group by (select min(each) from unnest(names_of(agent)) each), whose
    ) kept, lateral (
        select case when whose is null then slots else (terms ->> 'cap')::integer end as cap
        from deployed_agents
        where deployment in (own, (select active_deployment())) and agent = any (names_of(name))
        order by deployment = own limit 1
    ) limits
    where cardinality(runs) >= cap order by name, whose nulls first
$$;

-- How a child waits for one of these slots: by no run at all, if it needs one itself. Else null.
create or replace function chain_to_slots(c children, names text[], whose text)
returns text[] language sql stable as $$
    select case
        when needs_slot(c, names, whose) then '{}'
        else chain_of_waits(first_of_lane(c.lane), null, names, whose)
    end
$$;

create or replace function chain_in_words(runs text[]) returns text language sql stable as $$
    select string_agg(format('%s (run %s)', (select agent from live where run_id = run), run),
        ' -> ' order by place)
    from unnest(runs) with ordinality chain(run, place)
$$;

-- A keeper is held if its child waits for slots that held keepers have used up. This takes all of
-- them for held, and lets go of those that are not, until none is left or the rest hold each other.
create or replace function cycle_of_slots(asked children) returns text language plpgsql stable as $$
declare
    calls children[];
    held text[] := array(select possible_keepers());
    still text[];
    wanted record;
begin
    while cardinality(held) > 0 loop
        select * into wanted from used_up_by(held) pool,
            chain_to_slots(asked, pool.names, pool.whose) chain
        where chain is not null limit 1;
        exit when not found;
        calls := coalesce(calls, awaited_by_calls());
        still := array(
            with pools as materialized (select * from used_up_by(held))
            select distinct parent from unnest(calls) c
            where parent in (select unnest(runs) from pools)
                and exists (select from pools where chain_to_slots(c, names, whose) is not null)
        );
        if cardinality(still) = cardinality(held) then
            return format(
                'awaiting %s would close a cycle of slots: %s -> %s. Every slot of %s (%s: %s) is '
                    || 'kept by a tool that waits in such a cycle. Raise that limit, or do not '
                    || 'wait for the child',
                asked.agent, chain_in_words(asked.parent || wanted.chain), wanted.name, wanted.name,
                case when wanted.whose is null then '' else 'tenant.' end || 'max_concurrent_runs',
                wanted.cap
            );
        end if;
        held := still;
    end loop;
    return null;
end $$;

create or replace function cycle_of_lanes(asked children) returns text language sql stable as $$
    select format(
        'awaiting %s would close a cycle of lanes: %s. Each awaits a child that cannot end before '
            || 'the next does. Give the child another key, or do not wait for it',
        asked.agent, chain_in_words(asked.parent || chain)
    )
    from chain_of_waits(first_of_lane(asked.lane), asked.parent, null, null) chain
    where chain is not null
$$;

-- Of these newly awaited rows of `children`, those that are refused. No lane may be locked yet.
create or replace function child_refusals(ids text[]) returns table (link text, reason text)
language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_hashjoin = off
set enable_mergejoin = off set jit = off set enable_sort = off
set plan_cache_mode = force_generic_plan as $$
declare
    asked children;
    dropping text[];
begin
    if coalesce(cardinality(ids), 0) = 0 then
        return;
    end if;
    perform pg_advisory_xact_lock(hashtextextended(current_schema() || ' cycles', 0));
    update children set queues = null where id = any (ids) and queues is not null;
    dropping := array(
        select unnest(names_of(agent)) from deployed_agents
        where deployment = (select active_deployment()) and dismisses
            and strpos(definition, '"on_conflict":"drop"') > 0
    );
    foreach link in array ids loop
        update children c set queues = agent <> all (dropping), kept_slot = case
            when starts_with(id, 'call:')
            then (select array[owner, batch] from live where run_id = c.parent)
        end
        where id = link collate "C" returning * into asked;
        continue when not (found and asked.awaited and asked.answer is null and is_to_come(asked));
        reason := coalesce(cycle_of_lanes(asked), cycle_of_slots(asked));
        if reason is not null then
            update children set queues = null where id = link collate "C";
            return next;
        end if;
    end loop;
end $$;
