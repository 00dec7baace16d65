-- The copy of the verdicts topic, for lists and counts.

create or replace function needs_person(verdict text, acknowledged boolean) returns boolean
language sql immutable as $$
    select verdict in ('uncertain_effect', 'false_success', 'stuck', 'uncertain')
        and not acknowledged
$$;

create or replace function backlog() returns bigint language sql as $$
    select coalesce(sum(runs), 0)::bigint from verdict_counts where verdict = 'queued'
$$;

-- Copy a stretch of the topic, unless another process has moved the position. `ids` names the runs
-- that have a verdict and then those that have lost theirs; the other lists cover the first kind.
create or replace function copy_verdicts(
    expected text, reached text, ids text, names text, acknowledgements text, times text,
    minutes text, bodies text, tally json
) returns boolean language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
declare
    this_minute bigint := now_us() / 60000000;
    changed text[] := string_to_array(ids, E'\x1e');
    before bigint;
    were_acknowledged text[];
    apart text;
    mark text;
begin
    update verdict_position set offsets = reached, copied_at = now_us() where offsets = expected;
    if not found then
        return false;
    end if;
    before := backlog();

    with gone as (
        delete from verdicts where id = any (changed)
        returning id, verdict, acknowledged, ended_in, claimed_at
    ), changes as (
        select verdict, acknowledged, ended_in, -count(*) as runs from gone group by 1, 2, 3
        union all
        select item ->> 0, (item ->> 1)::boolean, (item ->> 2)::bigint, (item ->> 3)::bigint
        from json_array_elements(tally) item
    ), counted as (
        insert into verdict_counts as c
        select verdict, acknowledged, sum(runs) from changes group by 1, 2
        on conflict (verdict, acknowledged) do update set runs = c.runs + excluded.runs
    ), charted as (
        insert into activity as a (minute, ended)
        select ended_in, sum(runs) from changes where ended_in > this_minute - 120 group by 1
        on conflict (minute) do update set ended = a.ended + excluded.ended
    )
    select array_agg(id) into were_acknowledged from gone
    where acknowledged or claimed_at is not null;

    insert into verdicts (id, verdict, acknowledged, at, ended_in, body)
    select * from (
        select unnest(changed), unnest(string_to_array(names, ' ')) as verdict,
            unnest(string_to_array(acknowledgements, ' '))::boolean,
            unnest(string_to_array(times, ' '))::bigint,
            unnest(string_to_array(minutes, ' '))::bigint,
            unnest(string_to_array(bodies, E'\x1e'))
    ) copied
    where verdict is not null;

    if were_acknowledged is not null or strpos(acknowledgements, 't') > 0 then
        update ended e set acknowledged = v.acknowledged from verdicts v
        where v.id = any (changed) and (v.acknowledged or v.id = any (were_acknowledged))
            and v.ended_in > 0 and status = 'failed' and e.acknowledged <> v.acknowledged
            and run_id = split_part(v.id, ' ', 1) and agent = split_part(v.id, ' ', 2);
    end if;
    -- These runs are filed apart. That is read from the body, which older nodes copy too.
    for apart, mark in values ('resolved', ',"resolved_by":"'), ('continued', ',"continued_in":"')
    loop
        continue when coalesce(strpos(bodies, mark), 0) = 0;
        with marked as materialized (
            select id, verdict, acknowledged from verdicts
            where id = any (changed) and strpos(body, mark) > 0
        ), filed as (
            update verdicts set verdict = apart, acknowledged = false
            where id = any (array(select id from marked))
        )
        insert into verdict_counts as c
        select verdict, acknowledged, -count(*) from marked group by 1, 2
        union all
        select apart, false, count(*) from marked
        on conflict (verdict, acknowledged) do update set runs = c.runs + excluded.runs;
    end loop;

    insert into activity as a (minute, first_backlog, peak_backlog)
    values (this_minute, before, greatest(before, backlog()))
    on conflict (minute) do update set
        first_backlog = coalesce(a.first_backlog, excluded.first_backlog),
        peak_backlog = greatest(a.peak_backlog, excluded.peak_backlog);
    delete from activity where minute <= this_minute - 120;
    return true;
end $$;

-- Where to read on from. Kafka keeps a tombstone for a day, so a copy that has stood still for
-- that long starts over. What needs a person stays meanwhile, as it keeps its run from retention.
create or replace function locate_verdicts() returns text language plpgsql as $$
begin
    update verdict_position set offsets = '{}', copied_at = null
    where copied_at < now_us() - 86400000000;
    if found then
        delete from verdicts where not needs_person(verdict, acknowledged);
        delete from verdict_counts where not needs_person(verdict, acknowledged);
    end if;
    return (select offsets from verdict_position);
end $$;

-- Send the acknowledgements whose verdicts are still as they were read, and return their ids. One
-- with no body is for a failed run whose end has not been judged.
create or replace function acknowledge_verdicts(
    ids text[], bodies text[], parcels bytea[], person text
) returns setof text language plpgsql set enable_seqscan = off as $$
begin
    perform from verdict_position for update;  -- a copy locks the same rows in another order
    return query
    with seen as (
        select * from unnest(ids, bodies, parcels) s(id, body, parcel)
    ), claimed as (
        update verdicts v set claimed_by = person, claimed_at = now_us() from seen s
        where v.id = s.id and v.body = s.body and coalesce(claimed_at, 0) <= now_us() - 60000000
        returning v.id
    ), marked as (
        update ended e set acknowledged = true
        from (select id from claimed union all select id from seen where body is null) s
        where run_id = split_part(s.id, ' ', 1) and agent = split_part(s.id, ' ', 2)
            and status = 'failed' and not e.acknowledged
        returning s.id
    ), done as (
        select * from seen where id in (select id from claimed union select id from marked)
    ), sent as (insert into outbox (parcel) select parcel from done)
    select id from done;
    perform wake_workers();
end $$;

-- The runs that this one retries or reopens, the nearest first.
create or replace function earlier_runs(run text) returns setof text language plpgsql stable
set enable_seqscan = off as $$
begin
    loop
        select run_id into run from ended where retried_as = earlier_runs.run collate "default";
        exit when not found;
        return next run;
    end loop;
end $$;

-- This linked run, or the first after it that was not cancelled. Null leaves room for another.
create or replace function standing_link(run text) returns text language plpgsql stable strict
set enable_seqscan = off as $$
declare
    following text;
begin
    loop
        select retried_as into following from ended
        where run_id = run collate "C" and status = 'cancelled';
        exit when not found;
        run := following;
    end loop;
    return run;
end $$;
