-- What the other files share. After any edit in this folder, raise `FUNCTIONS_REVISION`.
--
-- Each function that a worker uses is called as one statement, so a client that freezes holds no
-- lock. Locks are taken in this order:
--   1. the scheduling lock, shared or exclusive, and never exclusive after shared;
--   2. a worker's own row, or an intake's positions;
--   3. the first rows of lanes, in the order of the lanes: see lanes.sql;
--   4. their other rows, and `waits`;
--   5. what a claim takes. It skips whatever is locked, so it never waits.
--
-- Lists of JSON documents arrive joined by the record separator, U+001E, which JSON cannot hold.
--
-- The tables swing between empty and huge faster than statistics follow, and a cached plan that was
-- made for an empty table would scan a huge one. So the `set` clauses of the hot functions make
-- them, and whatever they call, always use their indexes.

create or replace function now_us() returns bigint language sql volatile as $$
    select (date_part('epoch', clock_timestamp()) * 1000000)::bigint
$$;

-- Waits for every admit, claim and end that is under way, and holds up the next.
create or replace function lock_scheduling() returns void language plpgsql as $$
begin
    perform pg_advisory_xact_lock(hashtext(current_schema()), 1);
end $$;

create or replace function share_scheduling() returns void language plpgsql as $$
begin
    perform pg_advisory_xact_lock_shared(hashtext(current_schema()), 1);
end $$;

create or replace function active_deployment() returns text language plpgsql as $$
begin
    return (
        select d.id from workers w join deployments d on d.id = w.deployment
        where not w.draining order by d.introduced_at desc limit 1
    );
end $$;

-- All the names of the agent that has this one. A run keeps the name under which it was admitted.
create or replace function names_of(name text) returns text[] language plpgsql stable as $$
begin
    return coalesce((
        select array_agg(other.agent)
        from renamed_agents own join renamed_agents other using (original) where own.agent = name
    ), array[name]);
end $$;

create or replace function append_journal(run_ids text, bodies text)
returns void language plpgsql as $$
begin
    insert into journal (run_id, body)
    select * from unnest(string_to_array(run_ids, ' '), string_to_array(bodies, E'\x1e'));
end $$;

-- A journal entry about something that was done to a run from outside.
create or replace function note(action text, detail json default '{}')
returns text language sql as $$
    select json_build_object('type', 'note', 'v', 1, 'at', now_us(), 'action', action,
        'detail', detail)::text
$$;

create or replace function add_note(run text, action text, detail json)
returns void language sql as $$
    insert into journal (run_id, body) values (run, note(action, detail))
$$;

-- A session is not inactive while a run that opened it goes on, however long that waits.
create or replace function session_is_idle(s sessions) returns boolean language sql stable as $$
    select not exists (select from live where run_id = s.opened_by)
        and not exists (select from session_drafts d join live using (run_id) where d.life = s.life)
$$;
