-- A publication refuses an update to a table whose rows have no identity.
alter table verdict_position add only_row boolean primary key default true check (only_row);

-- Commands. Each reads without a lock, and then calls one of these, so that a client that is
-- suspended holds nothing. They return false, and change nothing, if what it read is out of date.

alter table live add recovered boolean not null default false;

update live l set recovered = true
where started_at is not null and exists (
    select from journal j
    where j.run_id = l.run_id and starts_with(body, '{"type" : "note"')
        and body ~ '^[^}]*?"at" : \d+, "action" : "recover"'
);

-- As before, but it keeps a recovery in mind: every release follows its request with this.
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

create function add_note(run text, action text, detail json) returns void language sql as $$
    insert into journal (run_id, body) values (run, note(action, detail))
$$;

-- Store the end of a run that no worker has, and whose journal has not grown.
create function end_idle_run(
    run text, seen_status text, seen_rows bigint,
    run_ids text, checkpoints text, opened json, closed json, moves json, endings json,
    outgoing bytea
) returns boolean language plpgsql as $$
begin
    perform lock_scheduling();
    if not exists (select from live where run_id = run and owner is null)
        or (select status from runs where run_id = run) <> seen_status
        or (select count(*) from journal where run_id = run) <> seen_rows
    then
        return false;
    end if;
    perform apply_changes(run_ids, checkpoints, opened, closed, moves, endings, outgoing);
    perform wake_workers();
    return true;
end $$;

-- Ask a started run's worker, or its next one, to `cancel` or to `recover` it.
create function request_of_run(run text, action text, detail json) returns boolean
language plpgsql as $$
begin
    perform lock_scheduling();
    update live set
        request = case when request = 'cancel' then request else action end,
        recovered = recovered or action = 'recover'
    where run_id = run and started_at is not null and quarantine is null
        and not (recovered and action = 'recover');
    if not found then
        return false;
    end if;
    perform add_note(run, action, detail), deliver_mail(run);
    return true;
end $$;

create function release_quarantine(run text, seen_rows bigint, action text, detail json)
returns boolean language plpgsql as $$
begin
    perform lock_scheduling();
    update live set quarantine = null, state = case state when 'waiting' then 'ready' else state end,
        deployment = coalesce(active_deployment(), deployment)
    where run_id = run and quarantine is not null
        and (select count(*) from journal where run_id = run) = seen_rows;
    if not found then
        return false;
    end if;
    perform add_note(run, action, detail), wake_workers();
    return true;
end $$;

create function decide_wait(
    seen_token text, seen_waiter text, decided text, action text, detail json, outgoing bytea
) returns boolean language plpgsql as $$
begin
    perform lock_scheduling();
    update waits set decision = decided
    where token = seen_token and waiter = seen_waiter and decision is null
        and (deadline is null or deadline > now_us());
    if not found then
        return false;
    end if;
    perform add_note(seen_waiter, action, detail), deliver_mail(seen_waiter);
    insert into outbox (parcel) select outgoing where outgoing is not null;
    return true;
end $$;

-- Keep a signal for a run that does not wait for it yet.
create function keep_signal(run text, signal text, decided text, detail json) returns boolean
language plpgsql as $$
begin
    perform lock_scheduling();
    if not exists (select from live where run_id = run) or exists (
        select from waits
        where run_id = run and kind = 'signal' and name = signal and decision is null
            and deadline > now_us()
    ) then
        return false;
    end if;
    insert into signals (run_id, name, decision) values (run, signal, decided);
    perform add_note(run, 'signalled', detail);
    return true;
end $$;

-- Runs that were quarantined from outside, and whose receipts have yet to say so.
create table unreported_quarantines (
    run_id text collate "C" primary key
);

-- Retention

-- Whether the run's latest deliverable check failed. Null if a worker of 0.1.0 ended the run.
alter table ended add check_failed boolean;

-- As before, but it stores that. And a run that had its key was the first of its lane, so the search
-- for the next starts there. Before it lies every dead row that a long transaction keeps.
create or replace function end_runs(endings json) returns void language plpgsql as $$
declare
    lanes text[];
    starts bigint[];
    moment bigint;
begin
    with gone as (
        delete from live l using json_to_recordset(endings) e(
            run_id text, status text, at bigint, error text, check_failed boolean
        )
        where l.run_id = e.run_id
        returning l.run_id, l.agent, l.lane, l.key, e.status, l.created_at, l.started_at, e.at,
            e.error, e.check_failed, l.seq, l.state
    ), kept as (
        insert into ended (
            run_id, agent, lane, key, status, created_at, started_at, ended_at, error, check_failed
        )
        select run_id, agent, lane, key, status, created_at, started_at, at, error, check_failed
        from gone
    )
    select array_agg(lane), array_agg(case when state not in ('queued', 'held') then seq end)
    into lanes, starts from gone;
    moment := now_us();
    update live set state = 'ready', due = moment
    where ctid = any (array(
        select head.ctid from unnest(lanes, starts) l(lane, start), lateral (
            select ctid, state from live
            where lane = l.lane and seq >= coalesce(l.start, -9223372036854775807)
            order by seq limit 1
        ) head
        where head.state = 'queued'
    ));
end $$;

-- Nobody noted when these lost their last worker, so an open run may have run on any of them.
update deployments set left_at = (select now_us()) where left_at is null;
