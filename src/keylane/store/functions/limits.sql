-- The rate limits of tools and providers. As in `rates.sql`, each is a log of what it has allowed.
-- But a call's place is dated only once the call has arrived, and may be given back, so places leave
-- the window in any order and have to be counted.
--
-- In a limit's line tenants take turns, and priority orders a tenant's steps. A run that waits here
-- has given up its slot, so the turns for slots alone would let one tenant fill the line.
--
-- A paused agent's steps are set aside if their runs have made no call. They keep their order.
--
-- Whoever changes a limit's places or waiters has locked its row in `limits`.

-- Lock a limit, give it these terms, and count the places in the window that ends now. Only those
-- that have crossed the window's start since the last time are read, in either direction.
create or replace function open_limit(rate text, new_most integer, new_span bigint)
returns limits language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
    r limits;
    edge bigint;
begin
    loop
        select * into r from limits where name = rate for no key update;
        exit when found;
        insert into limits (name, span) values (rate, new_span) on conflict do nothing;
    end loop;
    edge := now_us() - new_span;
    update limits set most = new_most, span = new_span, counted_from = edge,
        expires_at = expires_at + greatest(new_span - span, 0),
        used = used + sign(r.counted_from - edge)::integer * (
            select count(*) from limit_places
            where name = rate
                and at > least(edge, r.counted_from) and at <= greatest(edge, r.counted_from)
        )
    where name = rate returning * into r;
    return r;
end $$;

-- When an open limit that is full next has a place.
create or replace function next_place_at(r limits) returns bigint language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off as $$
begin
    return case when r.used >= r.most then (
        select at + r.span from limit_places where name = r.name and at > r.counted_from
        order by at offset r.used - r.most limit 1
    ) end;
end $$;

-- Changes whenever a worker comes or goes.
create or replace function current_crew() returns bigint language sql stable as $$
    select coalesce(sum(id * id), 0)::bigint from workers
$$;

-- How many waiters have been woken and are still expected. One that finds no slot or no worker
-- keeps its place in line, but soon stops holding up the others.
create or replace function expected_waiters(r limits) returns integer language plpgsql as $$
declare
    patience bigint := least(greatest(r.span, 5000000), 60000000);
    earliest bigint := now_us() - patience;
begin
    return (select count(*) from limit_waiters where name = r.name and called_at > earliest);
end $$;

-- How many more steps an open limit can let through now. After a pause they go a few at a time,
-- and then more, since nobody knows how many the provider will take.
create or replace function room_in_limit(r limits) returns integer language plpgsql as $$
begin
    if r.held_until > now_us() then
        return 0;
    end if;
    return greatest(0, least(
        r.most - r.used,
        case when r.most is null or r.passed is not null
            then least(1 + coalesce(r.passed, 0) / 2, 100) end
    ) - expected_waiters(r));
end $$;

-- The place at the back of a line. The handlers of cancelled runs stay at its front.
create or replace function back_of_line(turn text) returns bigint language sql as $$
    select case when turn = '' then 0 else nextval('limit_place_numbers') end
$$;

-- How many waiters may be due before this one, counted as far as `most`.
create or replace function waiters_ahead(w limit_waiters, most integer)
returns integer language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off as $$
begin
    return (
        select count(*) from (
            select from limit_waiters
            where name = w.name and called_at is null and not aside
                and (turn, rank, since, step) < (w.turn, w.rank, w.since, w.step)
            order by turn, rank, since, step limit most
        ) earlier
    ) + (
        select count(*) from (
            select from limit_waiters
            where name = w.name and called_at is null and not aside
                and turn > w.turn and w.turn <> ''
            order by turn limit most
        ) others
    );
end $$;

create or replace function is_paused(name text) returns boolean language sql stable as $$
    select exists (select from paused_agents where agent = any (names_of(name)))
$$;

-- Set paused agents' waiters aside, and put resumed agents' back. Each is moved once for a pause and
-- once for a resume. Returns false if more are left to move, and until then nobody may be chosen.
create or replace function follow_pauses(rate text) returns boolean language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_hashjoin = off
set enable_mergejoin = off set enable_sort = off set jit = off as $$
declare
    whose text := '';
    paused boolean;
    tenants text[];
    moves integer;
    moves_left integer := 1000;
begin
    loop
        select agent into whose from limit_waiters
        where name = rate and agent > whose order by agent limit 1;
        exit when not found;
        paused := is_paused(whose);
        with moved as (
            update limit_waiters set aside = paused, called_at = null where step = any (array(
                select step from limit_waiters
                where name = rate and agent = whose and aside = (not paused)
                order by since limit moves_left
            ))
            returning turn, since
        )
        select array_agg(turn order by oldest), sum(steps) into tenants, moves
        from (select turn, min(since) as oldest, count(*) as steps from moved group by turn) own;
        continue when moves is null;
        if paused then
            delete from limit_turns t where name = rate and turn = any (tenants) and not exists (
                select from limit_waiters
                where name = rate and turn = t.turn and called_at is null and not aside offset 0
            );
        else
            insert into limit_turns select rate, turn, back_of_line(turn) from unnest(tenants) turn
            on conflict do nothing;
        end if;
        moves_left := moves_left - moves;
        exit when moves_left = 0;
    end loop;
    return moves_left > 0;
end $$;

-- Give a step a place, dated `ahead` microseconds from now, or else keep it in line. Then `until`
-- is a time by which its turn should long have come, and `paused` says if a provider is the cause.
-- `pausable` says that a pause of its agent would hold it, once it is in line.
create or replace function take_place(
    rate text, most integer, span bigint, asker text, run text, asked_at bigint, ahead bigint,
    pausable boolean, out place bigint, out granted_at bigint, out until bigint, out paused boolean
) language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off as $$
declare
    r limits := open_limit(rate, most, span);
    moment bigint := now_us();
    mine limit_waiters;
    asking limit_waiters;
    room integer;
    may_go boolean;
begin
    if r.engaged and not pausable then  -- nor are its run's other steps, which may not ask again
        with freed as (
            update limit_waiters set agent = null, aside = false
            where run_id = run and name = rate and agent is not null returning turn
        )
        insert into limit_turns select rate, turn, back_of_line(turn) from freed
        on conflict do nothing;
    end if;
    select * into mine from limit_waiters where step = asker and name = rate;
    asking := row(asker, rate, run, '', 0, asked_at, null, null, false);
    if asked_at > 0 then
        select turn, -priority, case when pausable then agent end, pausable and is_paused(agent)
        into asking.turn, asking.rank, asking.agent, asking.aside from live where run_id = run;
        asking.aside := asking.aside is true;
        asking.turn := coalesce(asking.turn, '-');
        asking.rank := coalesce(asking.rank, 0);
    end if;
    if asking.aside and mine.step is not null then
        may_go := false;
    elsif mine.called_at is not null or (most is null and not r.engaged) then
        may_go := r.held_until <= moment and coalesce(r.used < most, true);
    else
        room := room_in_limit(r);
        if room > 0 and r.engaged and not follow_pauses(rate) then
            room := 0;
        end if;
        may_go := room > waiters_ahead(asking, room);
    end if;
    paused := not asking.aside
        and (r.held_until > moment or (r.passed is not null and coalesce(r.used < most, true)));
    if may_go then
        delete from limit_waiters where step = asker;
        if most is not null then
            place := nextval('limit_place_numbers');
            insert into limit_places values (rate, place, moment + ahead, moment + ahead + span);
            update limits set used = used + 1,
                expires_at = greatest(expires_at, moment + ahead + limits.span)
            where name = rate;
        end if;
        granted_at := moment;
        if r.engaged then
            update limits set crew = current_crew(), passed = case
                when passed is not null or limits.most is null
                then least(coalesce(passed, 0) + 1, 1000) end
            where name = rate;
        end if;
        return;
    end if;
    insert into limit_waiters select (asking).*
    on conflict (step) do update
    set name = rate, turn = asking.turn, rank = asking.rank, since = asked_at, called_at = null,
        agent = asking.agent, aside = asking.aside;
    insert into limit_turns select rate, asking.turn, back_of_line(asking.turn)
    where not asking.aside
    on conflict do nothing;
    update limits set engaged = true, crew = current_crew(),
        backlog_until = greatest(backlog_until, held_until, moment) + case
            when mine.step is null then coalesce(limits.span / limits.most, 1000000) else 0 end
    where name = rate
    returning 2 * backlog_until - moment + limits.span + 600000000 into until;
    -- The estimate may be far too low, so each time that it passes, the next is twice as far.
    until := until + case when asked_at > 0 then greatest(moment - asked_at, 0) else 0 end;
    if not r.engaged then
        perform wake_workers('limits');
    end if;
end $$;

-- Date a place now, when its call has certainly arrived. Give it back if the call was never made.
create or replace function settle_place(rate text, place bigint, made boolean)
returns void language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
    r limits;
    was bigint;
    moment bigint;
begin
    -- If this is lost, the place is only kept for longer.
    perform set_config('synchronous_commit', 'off', true);
    select * into r from limits where name = rate for no key update;
    moment := now_us();
    if made then
        select at into was from limit_places where name = rate and n = place;
        update limit_places set at = moment, expires_at = moment + r.span
        where name = rate and n = place;
    else
        delete from limit_places where name = rate and n = place returning at into was;
    end if;
    if found then
        update limits set expires_at = greatest(expires_at, moment + span),
            used = used - (was > counted_from)::integer + (made and moment > counted_from)::integer
        where name = rate;
    end if;
end $$;

-- A provider has asked for a pause. Returns false, and holds nothing back, once it has refused
-- every request for longer than `patience`. Until then its pauses grow, to 30 s if they are shorter.
create or replace function pause_limit(
    rate text, most integer, span bigint, pause bigint, patience bigint
) returns boolean language plpgsql
set enable_seqscan = off set jit = off as $$
declare
    r limits := open_limit(rate, most, span);
    moment bigint := now_us();
    since bigint := case
        when r.refusing_since is not null and moment < r.refusing_until + patience
        then r.refusing_since else moment + pause end;
    holds boolean := moment - since < patience;
    until bigint := moment + greatest(pause, least((moment - since) / 4, 30000000));
begin
    update limits set engaged = true, refusing_since = since,
        refusing_until = greatest(refusing_until, until),
        held_until = case when holds then greatest(held_until, until) else held_until end,
        passed = case when holds then 0 else passed end
    where name = rate;
    if not r.engaged then
        perform wake_workers('limits');
    end if;
    return holds;
end $$;

-- Wake `room` waiters of an open limit, one of each tenant in turn. That is the tenant's first by
-- priority, or its oldest once nine calls have gone past that and it has waited for 10 seconds.
create or replace function wake_in_turn(rate text, room integer) returns void language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off as $$
declare
    t limit_turns;
    waiter limit_waiters;
    oldest limit_waiters;
    locked text[] := '{}';  -- steps whose runs another transaction has. The next look wakes them
    after bigint := -1;  -- the tenants up to this place have only such steps
begin
    for tries in 1 .. 2 * room + 100 loop
        select * into t from limit_turns where name = rate and place > after order by place limit 1;
        exit when not found;
        select * into oldest from limit_waiters
        where name = rate and turn = t.turn and called_at is null and not aside
            and step <> all (locked)
        order by since, step limit 1;
        if not found then
            delete from limit_turns where name = rate and turn = t.turn and not exists (
                select from limit_waiters
                where name = rate and turn = t.turn and called_at is null and not aside
            );
            after := t.place;
            continue;
        end if;
        if is_owed(t.passes) and is_overdue(oldest.since, now_us()) then
            waiter := oldest;
        else
            select * into waiter from limit_waiters
            where name = rate and turn = t.turn and called_at is null and not aside
                and step <> all (locked)
            order by rank, since, step limit 1;
        end if;
        if not exists (select from live where run_id = waiter.run_id and quarantine is null) then
            delete from limit_waiters where step = waiter.step;
            continue;
        end if;
        exit when room = 0;
        room := room - 1;
        perform from live where run_id = waiter.run_id for no key update skip locked;
        if not found then
            locked := locked || waiter.step;
            continue;
        end if;
        update limit_waiters set called_at = now_us() where step = waiter.step;
        update limit_turns set place = back_of_line(turn),
            passes = case when waiter.step = oldest.step then 0 else passes + 1 end
        where name = rate and turn = t.turn;
        perform deliver_mail(waiter.run_id);
    end loop;
end $$;

-- Wake as many waiters as there are places. Returns the limits that are
-- engaged, and when to look at each again. It waits for no lock: any worker will do the rest.
create or replace function call_waiters(patience bigint)
returns table (rate text, look_at bigint) language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_hashjoin = off
set enable_mergejoin = off set enable_sort = off set jit = off as $$
declare
    r limits;
    room integer;
    soon bigint := now_us() + 50000;
begin
    -- A former primary refuses this. An idle worker would otherwise go on reading its stale limits.
    perform from limits where false for no key update;
    for rate in select name from limits where engaged order by name loop
        look_at := soon;
        select * into r from limits where name = rate for no key update skip locked;
        if not found then
            return next;
            continue;
        elsif not follow_pauses(rate) then
            return next;
            continue;
        end if;
        r := open_limit(rate, r.most, r.span);
        room := least(room_in_limit(r), 1000);
        -- A deploy may have changed the terms, which only a step can tell.
        if room = 0 and r.crew <> current_crew() and r.held_until <= now_us()
            and expected_waiters(r) = 0
        then
            room := 1;
        end if;
        perform wake_in_turn(rate, room);
        if exists (select from limit_waiters where name = rate and called_at is null and not aside)
        then
            if r.held_until > now_us() or r.used >= r.most then
                look_at := greatest(r.held_until, next_place_at(r));
            end if;
        elsif r.held_until > now_us() or expected_waiters(r) > 0
            or (r.refusing_since is not null and now_us() < r.refusing_until + patience)
        then
            look_at := null;
        elsif exists (select from limit_waiters where name = rate and aside) then
            look_at := null;
            update limits set passed = null where name = rate and passed is not null;
        else
            delete from limit_turns where name = rate;
            update limits set engaged = false, passed = null, backlog_until = 0 where name = rate;
            continue;
        end if;
        return next;
    end loop;
end $$;

-- Delete the places that have left their windows, and the limits that hold nothing back.
-- It takes the next `batch` limits after a name, and returns the last of them.
create or replace function sweep_limits(after text, batch integer) returns text language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
    r limits;
    moment bigint := now_us();
    last text;
begin
    for r in select * from limits where name > after order by name limit batch for update skip locked
    loop
        last := r.name;
        delete from limit_waiters w where name = r.name and called_at is not null
            and not exists (select from live where run_id = w.run_id);
        delete from limit_waiters w where name = r.name and aside
            and not exists (select from live where run_id = w.run_id);
        if r.expires_at < moment and not r.engaged then
            delete from limit_places where name = r.name;
            delete from limit_waiters where name = r.name and called_at is not null;
            delete from limits where name = r.name;
        else
            delete from limit_places
            where name = r.name and at <= r.counted_from and expires_at < moment;
        end if;
    end loop;
    return last;
end $$;
