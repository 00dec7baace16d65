-- How workers that claim at the same time stay within an agent's slots.
--
-- A worker *holds* its share or the slots that its runs have, whichever is more, and what all hold
-- fits the agent's slots. It claims within its share, with that row locked, and so needs nobody.
-- A share grows under the agent's lock, from the slots that nobody holds and then from other shares.
-- Runs are always counted, never tallied, so no way of ending or moving one can lose a slot.

create or replace function slots_by_worker(names text[])
returns table (worker bigint, used integer, held integer) language sql stable as $$
    select worker, sum(runs)::integer, greatest(sum(runs), sum(share))::integer from (
        select owner, 1, 0 from live
        where agent = any (names) and state = 'running' and owner is not null
        union all
        select worker, 0, slots from shares where agent = any (names)
    ) each(worker, runs, share)
    group by worker
$$;

-- Lock up to `wanted` of the agent's `cap` slots for this transaction. It waits for nobody: where
-- another claim is in its way, it may grant fewer than are free, and says so.
-- `used_here` and `held_by_others` are from one snapshot. `even` is the cap over all the workers.
create or replace function reserve_slots(
    me bigint, name text, names text[], cap integer, even integer, used_here integer,
    held_by_others integer, wanted integer, out granted integer, out hindered boolean
) language plpgsql as $$
declare
    own integer;
    resized integer;
begin
    select slots into own from shares where agent = name and worker = me
    for no key update skip locked;
    if not found and exists (select from shares where agent = name and worker = me) then
        granted := 0;
        hindered := true;
        return;
    end if;
    own := coalesce(own, 0);
    granted := least(own, cap - held_by_others) - used_here;
    if granted < wanted then
        wanted := (
            select count(*) from (
                select from live
                where agent = any (names) and state = 'ready' and quarantine is null limit wanted
            ) ready
        );
    end if;
    resized := greatest(used_here + wanted, even);
    if granted >= wanted then
        -- A busy worker's row is always locked, so it must give back what it does not need.
        resized := least(resized, own);
    elsif pg_try_advisory_xact_lock(hashtextextended(
        current_schema() || ' shares ' || (select min(each) from unnest(names) each), 0
    )) then
        resized := greatest(least(resized, make_room(me, names, cap, used_here + wanted)), 0);
        granted := resized - used_here;
    else
        resized := own;
    end if;
    if resized <> own then
        insert into shares values (name, me, resized)
        on conflict (agent, worker) do update set slots = resized;
    end if;
    granted := greatest(least(granted, wanted), 0);
    hindered := granted < wanted;
end $$;

-- Take unused slots from other shares, until this worker can hold `needed`. Returns how many it can.
create or replace function make_room(me bigint, names text[], cap integer, needed integer)
returns integer language plpgsql as $$
declare
    room integer;
    lenders bigint[];
    lender shares;
    spare integer;
begin
    select cap - coalesce(sum(held), 0),
        array_agg(worker order by held - used desc) filter (where held > used)
    into room, lenders from slots_by_worker(names) where worker <> me;
    for lender in
        select s.* from unnest(lenders) other, lateral (
            select * from shares where agent = any (names) and worker = other offset 0
        ) s
    loop
        exit when room >= needed;
        perform from shares where agent = lender.agent and worker = lender.worker
        for no key update skip locked;
        continue when not found;
        -- Counted again, since it may have claimed before its row was locked.
        select least(held - used, s.slots, needed - room) into spare
        from slots_by_worker(names) counted join shares s using (worker)
        where s.agent = lender.agent and s.worker = lender.worker;
        update shares set slots = slots - spare
        where agent = lender.agent and worker = lender.worker;
        room := room + spare;
    end loop;
    return room;
end $$;
