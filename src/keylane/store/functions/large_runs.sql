-- What keeps the cost of a wake from growing with a run's journal and waits: see engine/large/.

-- The woken runs that this worker said it would keep in memory.
create or replace function resting_with(worker bigint) returns text[] language plpgsql as $$
begin
    return array(select run_id from live where keeper = worker and state <> 'waiting');
end $$;

-- A claim leaves out the journals of those.
create or replace function bytes_to_send(worker bigint, ids text[]) returns bigint
language plpgsql as $$
declare
    resting constant text[] := resting_with(worker);
begin
    if resting <> '{}' then
        ids := array(select id from unnest(ids) id where id <> all (resting));
    end if;
    return journal_bytes(ids);
end $$;

-- Any other worker would have to replay the run, so its keeper has two seconds to come for it.
create or replace function is_left_to(keeper bigint, claimer bigint, due bigint, moment bigint)
returns boolean language plpgsql stable as $$
begin
    return keeper <> claimer and due > moment - 2000000
        and exists (select from workers where id = keeper and not draining);
end $$;

-- The rows after that number, less the first `skipped`, and without the text of checkpoints. A run
-- of which something is requested gets none, so that its worker reads it all.
create or replace function journal_after(run text, number bigint, skipped integer)
returns table (place bigint, note text) language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off as $$
begin
    return query
        select n, case when not starts_with(body, '{"type":"checkpoint"') then body end
        from (
            select n, body from journal where run_id = run and n > number order by n offset skipped
        ) later
        where exists (select from live where run_id = run and request is null)
        order by n;
end $$;

-- The decisions of these waits, and those that the run has yet to take, in the order of the waits.
create or replace function decided_waits(run text, tokens text[])
returns table (wait text, decided text) language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
begin
    return query
        select token, decision from (
            select token, decision, opened_at from waits
            where waiter = run and decision is not null and taken is null
            union all
            select token, decision, opened_at from waits
            where token = any (tokens) and decision is not null
                and (taken is not null or waiter <> run)
        ) found
        order by opened_at;
end $$;

-- The next answers of the children that a run awaits, each with its holder's journal.
create or replace function answers_after(run text, number bigint, most integer)
returns table (link text, place bigint, held_by text, refused text, bodies text[]) language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off
set plan_cache_mode = force_generic_plan as $$
begin
    return query
        select id, answer, holder, refusal,
            array(select body from journal where run_id = holder order by n)
        from children where parent = run and awaited and answer > number
        order by answer limit most;
end $$;
