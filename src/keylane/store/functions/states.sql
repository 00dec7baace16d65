-- The state of lanes. Only the run that has a lane's key writes its row, as that run completes.

-- Each of `data` is a `StateChange`. A clear that has come since the run read the state stands, as
-- though it had come just after the run.
create or replace function write_state(runs text[], data text[]) returns void language plpgsql
set enable_seqscan = off set jit = off as $$
declare
    c record;
begin
    for c in
        select run, change.* from unnest(runs, data) given(run, body), json_to_record(body::json)
        change(
            lane text, clears integer, ttl bigint, changed boolean, agent text, key text,
            key_path text, value text, shown text, afresh boolean, people text[]
        )
        where not exists (select from erased_runs where run_id = run)
        order by change.lane collate "C"
    loop
        delete from state_subjects where lane = c.lane and c.afresh;
        if not c.changed then
            update states set expires_at = now_us() + c.ttl
            where lane = c.lane and value is not null;
            continue;
        end if;
        insert into states as s
            (lane, agent, key, key_path, value, shown, run_id, changed_at, expires_at)
        values (
            c.lane, c.agent, c.key, c.key_path, c.value, c.shown, c.run, now_us(), now_us() + c.ttl
        )
        on conflict (lane) do update set
            (agent, key, key_path, value, shown, run_id, changed_at, expires_at) = (
                c.agent, c.key, c.key_path, c.value, c.shown, c.run, excluded.changed_at,
                excluded.expires_at
            )
        where s.clears = c.clears;
        if not found then
            perform add_note(c.run, 'state_dropped', json_build_object('cleared_by', cleared_by))
            from states where lane = c.lane;
        elsif c.value is null then
            delete from state_subjects where lane = c.lane;
        else
            insert into state_subjects select c.lane, unnest(c.people) on conflict do nothing;
        end if;
    end loop;
end $$;

-- Returns how many had a value.
create or replace function clear_states(lanes text[], who text, erasing boolean)
returns integer language plpgsql as $$
declare
    held integer;
begin
    select count(value) into held
    from (select value from states where lane = any (lanes) order by lane for update) locked;
    update states set value = null, shown = null, expires_at = null, missed_runs = 0,
        clears = clears + 1, cleared_by = who, cleared_at = now_us(),
        key = case when not erasing then key end
    where lane = any (lanes);
    delete from state_subjects where lane = any (lanes);
    if erasing then  -- an open run must still find that it was cleared
        delete from states s
        where lane = any (lanes) and not exists (select from live where live.lane = s.lane);
    end if;
    return held;
end $$;

-- A state does not expire under a run that has it.
create or replace function state_stands(s states) returns boolean language sql stable as $$
    select s.value is not null and (s.expires_at is null or s.expires_at > now_us() or exists (
        select from live where lane = s.lane and started_at <= s.expires_at
    ))
$$;
