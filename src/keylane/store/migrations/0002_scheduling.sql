-- Each function here is called as one statement, so a client that freezes holds no lock between
-- statements. Whatever changes which runs may start takes the environment's one scheduling lock.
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

-- Take up to `room` ready runs, within each agent's slots. Unless `greedy`, a worker takes only its
-- share of the slots. `left_over` says that free slots and ready runs remain for others.
create function claim(me workers, room integer, greedy boolean, out ids text[], out left_over boolean)
language plpgsql as $$
declare
    active text := active_deployment();
    manned text[] := array(select deployment from workers where not draining);
    moment bigint := now_us();
    a record;
    free integer;
    allowed integer;
    resumed text[];
    fresh text[];
begin
    ids := '{}';
    left_over := false;
    for a in
        select mine.agent, coalesce(newest.slots, mine.slots) as slots,
            exists (select from paused_agents p where p.agent = mine.agent) as paused
        from deployed_agents mine
        left join deployed_agents newest on newest.deployment = active and newest.agent = mine.agent
        where mine.deployment = me.deployment and exists (
            select from live where agent = mine.agent and state = 'ready' and quarantine is null
            offset 0
        )
        order by random()
    loop
        select a.slots - count(*),
            ceil(a.slots::numeric / greatest(1, cardinality(array_positions(manned, me.deployment))))
                - count(*) filter (where owner = me.id)
        into free, allowed
        from live where agent = a.agent and state = 'running' and owner is not null;
        continue when free <= 0;
        allowed := greatest(0, least(free, room, case when not greedy then allowed end));

        -- Runs that have started go first. One that belongs to another deployment's workers keeps
        -- a slot free until they come for it.
        select coalesce((array_agg(run_id) filter (where mine))[:allowed], '{}'), free - count(*)
        into resumed, free
        from (
            select run_id,
                deployment = me.deployment or (me.deployment = active and deployment <> all (manned))
                    as mine
            from live
            where agent = a.agent and state = 'ready' and quarantine is null
                and (started_at is null) = false
            order by due, run_id limit free
        ) woken;
        allowed := allowed - cardinality(resumed);

        fresh := case when a.paused or free = 0 then '{}' else array(
            select run_id from live
            where agent = a.agent and state = 'ready' and quarantine is null
                and (started_at is null) = true
            order by due, run_id limit least(free, allowed + 1)
        ) end;
        left_over := left_over or allowed = 0 or cardinality(fresh) > allowed
            or cardinality(manned) > cardinality(array_positions(manned, me.deployment));
        if me.deployment = active then
            resumed := resumed || fresh[:allowed];
        end if;
        ids := ids || resumed;
        room := room - cardinality(resumed);
    end loop;

    update live set state = 'running', owner = me.id, batch = me.batch, mail = 0,
        request = nullif(request, 'recover'), deployment = me.deployment,
        started_at = coalesce(started_at, moment)
    where run_id = any (ids);
end $$;

-- A worker's group commit: store its changes, then claim. The first row returned has no run id and
-- says when to ask again; the others are the claimed runs, with their journals.
create function commit_batch(
    worker bigint, number bigint, room integer, greedy boolean,
    run_ids text, checkpoints text, opened json, closed json, moves json, endings json,
    outgoing bytea
) returns table (claimed text, bodies text, next_due bigint, left_over boolean)
language plpgsql as $$
declare
    moved boolean := coalesce(moves, endings) is not null;
    me workers;
    ids text[];
    moment bigint;
begin
    if moved or room > 0 or coalesce(opened, closed) is not null then
        perform lock_scheduling();
    end if;
    update workers set batch = number where id = worker and batch < number returning * into me;
    if found then
        perform apply_changes(run_ids, checkpoints, opened, closed, moves, endings, outgoing);
        if moved or room > 0 then
            moment := now_us();
            update live set state = 'ready' where state = 'waiting' and due <= moment;
            moved := moved or found;
            select c.ids, c.left_over into ids, left_over from claim(me, room, greedy) c;
            if moved and left_over and exists (select from workers where id <> worker) then
                perform wake_workers();
            end if;
            select min(due) into next_due from live where state = 'waiting';
        end if;
    elsif exists (select from workers where id = worker) then
        -- This batch was committed before, and its answer was lost.
        ids := array(select run_id from live where owner = worker and batch = number);
    else
        raise exception 'the lease of worker % was taken over', worker using errcode = 'KL001';
    end if;
    return next;
    return query
        select id, (select string_agg(body, E'\x1e' order by n) from journal where run_id = id),
            null::bigint, null::boolean
        from unnest(ids) id;
end $$;

-- Copy a stretch of the dispatch topic, unless another process has moved one of its positions.
create function admit(
    positions json, run_ids text, bodies text, admitted json, released text[], dismissed json,
    repeated json
) returns boolean language plpgsql as $$
declare
    moment bigint;
    lanes text[];
begin
    perform lock_scheduling();
    if exists (
        select from json_to_recordset(positions) p(partition integer, expected bigint)
        join dispatch_positions stored using (partition)
        where stored.next_offset <> p.expected
    ) then
        return false;
    end if;
    insert into dispatch_positions
    select * from json_to_recordset(positions) p(partition integer, next_offset bigint)
    on conflict (partition) do update set next_offset = excluded.next_offset;

    moment := now_us();
    perform append_journal(run_ids, bodies);
    with added as (
        insert into live (run_id, agent, lane, seq, key, state, created_at, due)
        select *, moment from json_to_recordset(admitted) a(
            run_id text, agent text, lane text, seq bigint, key text, state text, at bigint
        )
        on conflict do nothing
        returning lane, state
    )
    select array_agg(lane) into lanes from added where state = 'queued';
    if released is not null then
        with freed as (
            update live set state = 'queued' where run_id = any (released) and state = 'held'
            returning lane
        )
        select lanes || array_agg(lane) into lanes from freed;
    end if;
    if dismissed is not null then
        perform end_runs(dismissed);
    end if;
    if lanes is not null then
        perform promote(lanes);
    end if;
    if repeated is not null then
        insert into duplicates
        select * from json_to_recordset(repeated) d(run_id text, "of" text) on conflict do nothing;
    end if;
    perform wake_workers();
    return true;
end $$;

-- End these workers' leases, and make their runs ready for others.
create function release_workers(ids bigint[]) returns void language plpgsql as $$
declare
    lost workers;
begin
    perform lock_scheduling();
    for lost in delete from workers where id = any (ids) returning * loop
        with freed as (
            update live set state = 'ready', owner = null, due = now_us()
            where owner = lost.id returning run_id
        )
        insert into journal (run_id, body)
        select run_id,
            note('lease_lost', json_build_object('worker', lost.id, 'last_seen', lost.renewed_at))
        from freed;
    end loop;
    perform wake_workers();
end $$;

create function take_over_expired() returns void language plpgsql as $$
begin
    if exists (select from workers where expires_at < now_us()) then
        -- A worker that froze while a large answer was on its way to it still holds the lock.
        perform pg_terminate_backend(s.pid) from pg_stat_activity s, workers w
        where w.expires_at < now_us() and s.usename = current_user
            and s.datname = current_database() and s.state = 'active'
            and s.application_name = current_schema() || ':' || w.id;
        perform lock_scheduling();
        perform release_workers(
            array(select id from workers where expires_at < now_us() for update)
        );
    end if;
end $$;

-- An agent counts as removed once a deployment without it is active. One that no deployment has
-- had yet is left alone: its router may simply have been updated before its workers.
create function quarantine_removed() returns void language plpgsql as $$
declare
    removed text[] := array(
        select agent from deployed_agents a join deployments d on d.id = a.deployment
        group by agent
        having max(d.introduced_at) < (
            select introduced_at from deployments where id = (select active_deployment())
        )
    );
    reasons constant json := '["its agent was removed"]';
begin
    if exists (
        select from live where agent = any (removed) and state = 'ready' and quarantine is null
    ) or exists (
        select from live where agent = any (removed) and state = 'waiting' and quarantine is null
            and cardinality(removed) > 0
    ) then
        perform lock_scheduling();
        with held as (
            update live set quarantine = reasons::text
            where agent = any (removed) and quarantine is null and owner is null and (
                deployment is null
                or deployment not in (select deployment from workers where not draining)
            )
            returning run_id
        )
        insert into journal (run_id, body)
        select run_id, note('quarantined', json_build_object('reasons', reasons)) from held;
    end if;
end $$;

-- These tables swing between empty and huge faster than statistics follow, and a cached plan that
-- was made for an empty table would scan a huge one. So the hot functions always use their indexes.
do $$
declare
    name text;
begin
    foreach name in array array['commit_batch', 'admit'] loop
        execute format(
            'alter function %I set enable_seqscan = off set enable_bitmapscan = off '
            'set enable_hashjoin = off set enable_mergejoin = off set jit = off '
            'set plan_cache_mode = force_generic_plan', name
        );
    end loop;
end $$;
