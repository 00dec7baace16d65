-- How a worker stores what its runs have done.

-- A worker's group commit: store its changes, then claim. The first row returned has no run id and
-- says when to ask again; the others are the claimed runs, with their journals.
--
-- A busy key would pay two commits a run, one to claim it and one for its attempt. So a small claim
-- also shows each run's successor, whose attempt the worker sends along with the run's end.
create or replace function commit_batch(
    worker bigint, number bigint, room integer, greedy boolean,
    run_ids text, checkpoints text, opened json, closed json, moves json, endings json,
    outgoing bytea, successors text, attempts text, receipts bytea[]
) returns table (claimed text, bodies text, successor text, next_due bigint, left_over boolean)
language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_hashjoin = off
set enable_mergejoin = off set jit = off set enable_sort = off
set plan_cache_mode = force_generic_plan as $$
declare
    moved boolean := coalesce(moves, endings) is not null;
    me workers;
    news_due bigint;
    taken record;
    ids text[];
    resting text[];
begin
    if moved or room > 0 or coalesce(opened, closed) is not null then
        perform share_scheduling();
    end if;
    update workers set batch = number where id = worker and batch < number returning * into me;
    if found then
        perform apply_changes(run_ids, checkpoints, opened, closed, moves, endings, outgoing);
        if moved or room > 0 then
            select due into news_due from child_news order by due limit 1;
            if news_due <= now_us() then
                news_due := settle_children();
                moved := true;
            end if;
            select due into next_due from live
            where state = 'waiting' and due is not null order by due limit 1;
            if next_due <= now_us() then
                next_due := wake_sleepers();
                moved := true;
            end if;
            taken := claim(me, room, greedy);
            ids := taken.ids;
            left_over := taken.left_over;
            next_due := least(next_due, next_turn_due(), news_due);
            if successors is not null then
                with begun as (
                    select * from unnest(
                        string_to_array(successors, ' '), string_to_array(attempts, E'\x1e'),
                        receipts
                    ) s(id, body, parcel)
                    where id = any (ids) and (select count(*) from journal where run_id = id) = 1
                ), stored as (
                    insert into journal (run_id, body) select id, body from begun
                )
                insert into outbox (parcel) select parcel from begun;
            end if;
            if (moved or ids <> '{}') and exists (select from workers where id <> worker) then
                if moved and left_over then
                    perform wake_workers();
                else
                    perform owe_wake('if claimable');
                end if;
            end if;
        end if;
    elsif exists (select from workers where id = worker) then
        -- This batch was committed before, and its answer was lost.
        ids := array(select run_id from live where owner = worker and batch = number);
        perform owe_wake('mail');  -- and with it, the wakes that it owed
    else
        raise exception 'the lease of worker % was taken over', worker using errcode = 'KL001';
    end if;
    return next;
    if ids <> '{}' then
        resting := resting_with(worker);
    end if;
    return query
        select id, case when id = any (resting) then 'rests' else (
                select string_agg(body, E'\x1e' order by n) from journal where run_id = id
            ) end,
            case when cardinality(ids) <= 8 then (
                select case when octet_length(body) < 16384 then body end from journal
                where run_id = (
                    select behind.run_id from live own, lateral (
                        select run_id, state from live where lane = own.lane and seq > own.seq
                        order by seq limit 1
                    ) behind
                    where own.run_id = id and behind.state = 'queued'
                )
                order by n limit 1
            ) end,
            null::bigint, null::boolean
        from unnest(ids) id;
end $$;

-- Everything that a batch of runs has done since its last commit.
create or replace function apply_changes(
    run_ids text, checkpoints text, opened json, closed json, moves json, endings json,
    outgoing bytea
) returns void language plpgsql as $$
begin
    if coalesce(opened, moves, endings, closed) is not null then
        perform lock_own_lanes(array(
            select run_id from json_to_recordset(endings) e(run_id text)
            union all select run_id from json_to_recordset(moves) m(run_id text)
            union all select waiter from json_to_recordset(opened) w(waiter text)
            -- The intake decides the waits of several runs at once, too.
            union all select waiter from json_to_recordset(closed) c(token text), lateral (
                select waiter from waits
                where token = c.token and kind = 'signal' and decision is null offset 0
            ) undecided
        ));
    end if;
    if run_ids is not null then
        perform append_journal(run_ids, checkpoints);
    end if;
    if opened is not null then
        perform open_waits(opened);
    end if;
    if closed is not null then
        update waits w set decision = coalesce(w.decision, c.decision), taken = true
        from json_to_recordset(closed) c(token text, decision text)
        where w.token = c.token and w.taken is null;
    end if;
    if moves is not null then
        -- A run that asks to wait, but has an unseen notification, is ready again at once.
        update live l set
            state = case when m.state = 'waiting' and l.mail > m.mail then 'ready' else m.state end,
            due = case when m.state = 'waiting' and l.mail <= m.mail then m.due else now_us() end,
            owner = case when m.state = 'lingering' then l.owner end,
            quarantine = m.quarantine, keeper = m.keeper
        from json_to_recordset(moves) m(
            run_id text, state text, due bigint, mail integer, quarantine text, keeper bigint
        )
        where l.run_id = m.run_id;
    end if;
    if endings is not null then
        perform end_runs(endings);
    end if;
    if outgoing is not null then
        perform add_parcel(outgoing, endings);
    end if;
end $$;

create or replace function open_waits(opened json) returns void language plpgsql as $$
declare
    wait waits;
    early text;
begin
    for wait in select * from json_populate_recordset(null::waits, opened) loop
        if wait.kind = 'signal' then
            delete from signals where run_id = wait.run_id and n = (
                select min(n) from signals where run_id = wait.run_id and name = wait.name
            ) returning decision into early;
            wait.decision := coalesce(early, next_key_signal(wait));
        end if;
        insert into waits select wait.*
        on conflict (token) do update set waiter = excluded.waiter
        returning decision into early;
        if early is not null then
            perform deliver_mail(wait.waiter);
        end if;
    end loop;
end $$;

-- Notify a run that something was decided for it, whether it is suspended or executing. It also
-- records a recovery, because every release of Keylane follows its request with this call.
create or replace function deliver_mail(run text) returns void language plpgsql as $$
begin
    update live set
        mail = mail + 1,
        due = case when state = 'waiting' then now_us() else due end,
        state = case when state = 'waiting' then 'ready' else state end,
        recovered = recovered or request is not distinct from 'recover'
    where run_id = run;
    perform wake_workers('mail');
end $$;

-- `commit_batch`, for a batch in which runs have emitted records.
create or replace function commit_with_emits(
    worker bigint, number bigint, room integer, greedy boolean,
    run_ids text, checkpoints text, opened json, closed json, moves json, endings json,
    outgoing bytea, successors text, attempts text, receipts bytea[],
    emitted json, records bytea[]
) returns table (claimed text, bodies text, successor text, next_due bigint, left_over boolean)
language plpgsql as $$
begin
    if coalesce(moves, endings, opened, closed) is not null or room > 0 then
        perform share_scheduling();  -- before the worker's row, as everyone takes them
    end if;
    perform from workers where id = worker and batch < number for no key update;
    if found then
        insert into emits (id, run_id, agent, topic, at, record)
        select e ->> 0, e ->> 1, e ->> 2, e ->> 3, (e ->> 4)::bigint, record
        from rows from (json_array_elements(emitted), unnest(records))
            with ordinality given(e, record, place)
        order by place on conflict do nothing;
    end if;
    return query select * from commit_batch(
        worker, number, room, greedy, run_ids, checkpoints, opened, closed, moves, endings,
        outgoing, successors, attempts, receipts
    );
end $$;
