-- Signals for a key. A signal is given to a wait, and is taken only when the run's code has had it.
--
-- So a run's end needs to do nothing: what it was given and did not take is free once it is gone.
-- The lane's first row orders a signal's arrival with the opening and closing of waits.

-- Store signals, in their order, and give each to a wait that is open for it. Safe to repeat.
create or replace function keep_key_signals(arrived json, decisions text[]) returns void
language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
    signal key_signals;
    holder text;
    wait waits;
    added text[];
    detail json;
begin
    perform share_scheduling();
    perform from (
        select distinct lane collate "C" from json_to_recordset(arrived) a(lane text)
        order by 1 offset 0
    ) sorted, lateral (
        select from live where lane = sorted.lane order by seq limit 1 for key share
    ) locked;
    with stored as (
        insert into key_signals (
            id, agent, lane, name, at, expires_at, in_doubt, source, event_id, seen_until, sender,
            body, decision
        )
        select id, agent, lane, name, at, coalesce(expires_at, now_us() + keep_for), in_doubt,
            source, event_id, seen_until, sender, body, decisions[place]
        from rows from (json_to_recordset(arrived) as (
            id text, agent text, lane text, name text, at bigint, keep_for bigint,
            expires_at bigint, in_doubt boolean, source text, event_id text, seen_until bigint,
            sender text, body text
        )) with ordinality a(
            id, agent, lane, name, at, keep_for, expires_at, in_doubt, source, event_id,
            seen_until, sender, body, place
        )
        -- A conflict would wait for a commit that has changed the row, and now wants the lane.
        where not exists (select from key_signals known where known.id = a.id offset 0)
        order by place on conflict do nothing returning id, n, in_doubt
    )
    select array_agg(id order by n) into added from stored where not in_doubt;
    for signal in select * from key_signals where id = any (added) order by lane, n loop
        holder := (select run_id from live where lane = signal.lane order by seq limit 1);
        loop
            select * into wait from waits
            where run_id = holder and kind = 'signal' and name = signal.name and decision is null
                and deadline > now_us()
            order by opened_at limit 1;
            exit when not found;
            detail := json_build_object('by', signal.sender, 'token', wait.token);
            if decide_wait(wait.token, holder, signal.decision, 'signalled', detail, null) then
                perform give_key_signal(signal.id, wait);
                exit;
            end if;
        end loop;
    end loop;
end $$;

create or replace function give_key_signal(signal text, wait waits) returns text
language plpgsql as $$
declare
    given text;
begin
    update key_signals
    set run_id = wait.waiter, token = wait.token, given_at = wait.opened_at, handed = false
    where id = signal returning decision into given;
    return given;
end $$;

-- The decision for a wait that is being opened, if a signal is there for it. Those that its run
-- has inherited or had in an earlier plan come first: `engine/signals/taking.py` has the terms.
create or replace function next_key_signal(wait waits) returns text language plpgsql as $$
declare
    terms constant json := wait.detail;
    since constant bigint := coalesce((terms ->> 'plan_started_at')::bigint, 1);
    own_lane constant text := (select lane from live where run_id = wait.waiter);
    chosen text;
begin
    select id into chosen from key_signals
    where run_id = wait.waiter and name = wait.name and given_at < since and decision is not null
    order by given_at, n limit 1;
    if chosen is null and terms -> 'left_out' is not null then
        select id into chosen from key_signals
        where run_id = wait.waiter and name = wait.name and not handed and decision is not null
            and token in (select json_array_elements_text(terms -> 'left_out'))
        order by given_at, n limit 1;
    end if;
    if chosen is null then
        select id into chosen from key_signals
        where lane = own_lane and name = wait.name and state = 'kept'
            and run_id is distinct from wait.waiter and expires_at > now_us()
        order by n limit 1 for update;
    end if;
    return case when chosen is not null then give_key_signal(chosen, wait) end;
end $$;

create or replace function write_signals_inherited(runs text[], data text[]) returns void
language plpgsql as $$
begin
    update key_signals s set run_id = heir, token = null, given_at = 0, handed = false
    from unnest(runs, data) given(heir, terms)
    where s.run_id = terms::json ->> 'from' and s.state = 'taken';
end $$;

create or replace function write_signals_taken(runs text[], data text[]) returns void
language plpgsql as $$
begin
    update key_signals s set state = 'taken', handed = true
    from unnest(runs, data) given(run, terms)
    where s.id = terms::json ->> 'id' and s.run_id = run and not handed and s.state <> 'erased';
end $$;

-- Each becomes an outbox record, unless a wait has been given it since `tokens` were read.
create or replace function expire_key_signals(ids text[], tokens text[], parcels bytea[])
returns bigint language plpgsql as $$
declare
    done bigint;
begin
    with due as (
        select s.id, s.n, parcel from unnest(ids, tokens, parcels) seen(id, token, parcel), lateral (
            select id, n from key_signals
            where id = seen.id and state = 'kept' and token is not distinct from seen.token
            for update skip locked
        ) s
    ), marked as (
        update key_signals set state = 'expired', run_id = null, token = null, expires_at = now_us()
        where id in (select id from due)
    )
    insert into outbox (parcel) select parcel from due order by n;
    get diagnostics done = row_count;
    return done;
end $$;

-- Leave only the ids of a person's signals, and of those of theirs that are on their way.
create or replace function erase_key_signals(ids text[], sources text[]) returns void
language plpgsql as $$
begin
    perform lock_scheduling();
    insert into key_signals (id, agent, lane, name, state, at, expires_at, in_doubt, source)
    select id, '', '', '', 'erased', now_us(), now_us(), false, source
    from unnest(ids, sources) given(id, source)
    on conflict (id) do update
    set state = 'erased', sender = null, body = null, decision = null, expires_at = now_us();
end $$;

-- `decide_wait` or, with no wait, `keep_signal`: once for each idempotency key.
create or replace function signal_once(
    run text, once text, wait text, signal text, decided text, detail json
) returns boolean language plpgsql as $$
begin
    perform share_scheduling();
    perform from live where run_id = run for no key update;
    if exists (select from sent_signals where run_id = run and digest = once) then
        return false;
    end if;
    if not (case when wait is null then keep_signal(run, signal, decided, detail)
        else decide_wait(wait, run, decided, 'signalled', detail, null) end)
    then
        return false;
    end if;
    insert into sent_signals values (run, once, wait is not null);
    return true;
end $$;
