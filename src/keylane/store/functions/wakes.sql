-- How workers hear that there is something to do. They also look every second.
--
-- A transaction that notifies holds a lock of the whole server until it is flushed. So commits and
-- admits put off their wakes, and send them afterwards, in a transaction that has nothing to flush.

create or replace function wake_workers(reason text default '') returns void language plpgsql as $$
begin
    if not owe_wake(reason) then
        perform pg_notify(current_schema(), reason);
    end if;
end $$;

-- For the rest of this transaction. Its caller passes `owed_wakes()` to `send_wakes` after it.
create or replace function put_off_wakes() returns boolean language sql as $$
    select set_config('keylane.owed_wakes', '{}', true) is not null
$$;

create or replace function owed_wakes() returns text[] language sql as $$
    select nullif(current_setting('keylane.owed_wakes', true), '')::text[]
$$;

-- Returns false if wakes are not being put off.
create or replace function owe_wake(reason text) returns boolean language plpgsql as $$
declare
    owed constant text[] := owed_wakes();
begin
    if reason <> all (owed) then
        perform set_config('keylane.owed_wakes', (owed || reason)::text, true);
    end if;
    return owed is not null;
end $$;

-- One commit may free a slot while another readies a run, and neither sees the other. So each owes
-- the reason `if claimable`, and whichever looks last sees both.
create or replace function send_wakes(reasons text[]) returns void language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_hashjoin = off
set enable_mergejoin = off set jit = off set enable_sort = off
set plan_cache_mode = force_generic_plan as $$
begin
    if reasons <> '{if claimable}' then
        perform wake_workers(reason) from unnest(array_remove(reasons, 'if claimable')) reason;
    elsif exists (
        select from deployed_agents a, lateral (select names_of(agent) as names offset 0) known
        where deployment = any (array(select deployment from workers where not draining)) and case
            when exists (select from woken_runs where agent = any (names) offset 0)
                or exists (select from fresh_runs where agent = any (names) offset 0)
                    and not exists (select from paused_agents where agent = any (names) offset 0)
            then slots > (
                select count(*) from live
                where agent = any (names) and state = 'running' and owner is not null
            ) and (terms is null or turns_waiting(agent))
        end
    ) then
        perform wake_workers();
    end if;
end $$;
