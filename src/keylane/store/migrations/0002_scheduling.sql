-- Each function that a worker uses is called as one statement, so a client that freezes holds no
-- lock. Whatever changes which runs may start takes the environment's one scheduling lock.
--
-- Lists of JSON documents arrive joined by the record separator, U+001E, which JSON cannot hold.

create function now_us() returns bigint language sql volatile as $$
    select (date_part('epoch', clock_timestamp()) * 1000000)::bigint
$$;

create function lock_scheduling() returns void language plpgsql as $$
begin
    perform pg_advisory_xact_lock(hashtext(current_schema()), 1);
end $$;

create function wake_workers(reason text default '') returns void language plpgsql as $$
begin
    perform pg_notify(current_schema(), reason);
end $$;

create function active_deployment() returns text language plpgsql as $$
begin
    return (
        select d.id from workers w join deployments d on d.id = w.deployment
        where not w.draining order by d.introduced_at desc limit 1
    );
end $$;

-- Give each lane's key to its earliest run, if that run may have it.
create function promote(lanes text[]) returns void language plpgsql as $$
declare
    moment bigint := now_us();
begin
    update live set state = 'ready', due = moment
    where ctid = any (array(
        select head.ctid from (select distinct unnest(lanes) as lane) l,
        lateral (select ctid, state from live where lane = l.lane order by seq limit 1) head
        where head.state = 'queued'
    ));
end $$;

create function append_journal(run_ids text, bodies text) returns void language plpgsql as $$
begin
    insert into journal (run_id, body)
    select * from unnest(string_to_array(run_ids, ' '), string_to_array(bodies, E'\x1e'));
end $$;

-- A journal entry about something that was done to a run from outside.
create function note(action text, detail json default '{}') returns text language sql as $$
    select json_build_object('type', 'note', 'v', 1, 'at', now_us(), 'action', action,
        'detail', detail)::text
$$;

create function end_runs(endings json) returns void language plpgsql as $$
declare
    lanes text[];
begin
    with gone as (
        delete from live l
        using json_to_recordset(endings) e(run_id text, status text, at bigint, error text)
        where l.run_id = e.run_id
        returning l.run_id, l.agent, l.lane, l.key, e.status, l.created_at, l.started_at, e.at,
            e.error
    ), kept as (
        insert into ended (run_id, agent, lane, key, status, created_at, started_at, ended_at, error)
        select * from gone
    )
    select array_agg(lane) into lanes from gone;
    perform promote(lanes);
end $$;

-- Tell a run that something was decided for it, whether it is suspended or executing.
create function deliver_mail(run text) returns void language plpgsql as $$
begin
    update live set
        mail = mail + 1,
        due = case when state = 'waiting' then now_us() else due end,
        state = case when state = 'waiting' then 'ready' else state end
    where run_id = run;
    perform wake_workers('mail');
end $$;

create function open_waits(opened json) returns void language plpgsql as $$
declare
    wait waits;
    early text;
begin
    for wait in select * from json_populate_recordset(null::waits, opened) loop
        if wait.kind = 'signal' then
            delete from signals where run_id = wait.run_id and n = (
                select min(n) from signals where run_id = wait.run_id and name = wait.name
            ) returning decision into early;
            wait.decision := early;
        end if;
        insert into waits select wait.*
        on conflict (token) do update set waiter = excluded.waiter
        returning decision into early;
        if early is not null then
            perform deliver_mail(wait.waiter);
        end if;
    end loop;
end $$;

-- Everything that a batch of runs has done since its last commit.
create function apply_changes(
    run_ids text, checkpoints text, opened json, closed json, moves json, endings json,
    outgoing bytea
) returns void language plpgsql as $$
begin
    if run_ids is not null then
        perform append_journal(run_ids, checkpoints);
    end if;
    if opened is not null then
        perform open_waits(opened);
    end if;
    if closed is not null then
        update waits w set decision = c.decision
        from json_to_recordset(closed) c(token text, decision text)
        where w.token = c.token and w.decision is null;
    end if;
    if moves is not null then
        -- A run that asks to wait, but has mail that it has not seen, is ready again at once.
        update live l set
            state = case when m.state = 'waiting' and l.mail > m.mail then 'ready' else m.state end,
            due = case when m.state = 'waiting' and l.mail <= m.mail then m.due else now_us() end,
            owner = case when m.state = 'lingering' then l.owner end,
            quarantine = m.quarantine
        from json_to_recordset(moves) m(
            run_id text, state text, due bigint, mail integer, quarantine text
        )
        where l.run_id = m.run_id;
    end if;
    if endings is not null then
        perform end_runs(endings);
    end if;
    if outgoing is not null then
        insert into outbox (parcel) values (outgoing);
    end if;
end $$;

-- These tables swing between empty and huge faster than statistics follow, and a cached plan that
-- was made for an empty table would scan a huge one. So the hot functions always use their indexes.
create procedure pin_plans(name text) language plpgsql as $$
begin
    execute format(
        'alter function %I set enable_seqscan = off set enable_bitmapscan = off '
        'set enable_hashjoin = off set enable_mergejoin = off set jit = off '
        'set enable_sort = off set plan_cache_mode = force_generic_plan', name
    );
end $$;
