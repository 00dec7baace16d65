-- An outbox record goes to each topic at that topic's own pace, and is deleted when both have it.

-- Under `drop` and `coalesce` it matters to a sender when the scheduler hears of a run's end, so
-- the record names the runs of such agents that it finishes.
create or replace function add_parcel(outgoing bytea, endings json)
returns void language plpgsql as $$
declare
    pending text[];
begin
    if endings is not null and exists (select from deployed_agents where dismisses) then
        select array_agg(e.run_id) into pending
        from json_to_recordset(endings) e(run_id text), lateral (
            select agent, key from ended where run_id = e.run_id offset 0
        ) run
        where run.key is not null
            and exists (
                select from deployed_agents
                where agent = any (names_of(run.agent collate "default")) and dismisses
            );
    end if;
    insert into outbox (parcel, finishes) values (outgoing, pending);
end $$;

-- The oldest records that each of these topics lacks, up to 1,000 and 8 MB for each.
-- `between` leaves `outbox_by_topic` as the only index with that order. Given `=`, the planner may
-- walk the primary key through the other topic's whole backlog.
create or replace function oldest_parcels(wanted text[])
returns table (parcel_id bigint, body bytea, pending text[], topics text[]) language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_hashjoin = off
set enable_mergejoin = off set jit = off set enable_sort = off
set plan_cache_mode = force_generic_plan as $$
begin
    return query
    select id, o.parcel, o.finishes, chosen.lacking from (
        select id, array_agg(topic) as lacking from unnest(wanted) topic, lateral (
            select id, sum(size) over (order by id) - size as before from (
                select oldest.* from unnest(array['both', topic]) state, lateral (
                    select id, octet_length(parcel) as size from outbox
                    where waits_for between state and state
                    order by waits_for, id limit 1000
                ) oldest
                order by id limit 1000
            ) merged
        ) sized
        where before < 8000000 group by id
    ) chosen, lateral (select parcel, finishes from outbox where id = chosen.id offset 0) o
    order by id;
end $$;

-- Note which records each topic has taken. `health` has taken those in `in_part` without the
-- receipts of their `finishes`, so it gets them again once `commands` has them.
create or replace function settle_parcels(commands bigint[], health bigint[], in_part bigint[])
returns void language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_hashjoin = off
set enable_mergejoin = off set jit = off set enable_sort = off
set plan_cache_mode = force_generic_plan as $$
begin
    delete from outbox where id = any (commands || health)
        and (waits_for = 'health' or id = any (commands))
        and (id = any (health) or (waits_for = 'commands' and finishes is null));
    update outbox set waits_for = 'health', finishes = null where id = any (commands);
    update outbox set waits_for = 'commands'
    where id = any (health || in_part) and waits_for || '' = 'both';
end $$;
