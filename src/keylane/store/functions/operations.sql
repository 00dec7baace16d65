-- Each operation reads without a lock, and then calls one of these, so that a client that is
-- suspended holds nothing. They return false, and change nothing, if what it read is out of date.

-- Store the end of a run that no worker has, and whose journal has not grown.
create or replace function end_idle_run(
    run text, seen_status text, seen_rows bigint,
    run_ids text, checkpoints text, opened json, closed json, moves json, endings json,
    outgoing bytea
) returns boolean language plpgsql as $$
begin
    perform share_scheduling();
    perform lock_lane_of(run);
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

-- Ask a started run's worker, or its next one, to `cancel` or to `recover` it. A cancel whose
-- detail has `force` skips the workflow's handlers.
create or replace function request_of_run(run text, action text, detail json) returns boolean
language plpgsql as $$
begin
    perform share_scheduling();
    update live set
        request = case
            when request = 'force' or detail ->> 'force' = 'true' then 'force'
            when request = 'cancel' then request
            else action
        end,
        recovered = recovered or action = 'recover'
    where run_id = run and started_at is not null and quarantine is null
        and not (recovered and action = 'recover');
    if not found then
        return false;
    end if;
    perform add_note(run, action, detail), deliver_mail(run);
    return true;
end $$;

-- A run that is suspended, and not quarantined, may be migrated too. It is woken for that.
create or replace function release_quarantine(
    run text, seen_rows bigint, action text, detail json
) returns boolean language plpgsql as $$
begin
    perform share_scheduling();
    perform from live where run_id = run for no key update;
    update live set quarantine = null,
        state = case state when 'waiting' then 'ready' else state end,
        due = case when state = 'waiting' and quarantine is null then now_us() else due end,
        deployment = coalesce(active_deployment(), deployment)
    where run_id = run
        and (quarantine is not null or action = 'migrate' and started_at is not null and owner is null)
        and (select count(*) from journal where run_id = run) = seen_rows;
    if not found then
        return false;
    end if;
    perform add_note(run, action, detail), wake_workers();
    return true;
end $$;

create or replace function decide_wait(
    seen_token text, seen_waiter text, decided text, action text, detail json, outgoing bytea
) returns boolean language plpgsql as $$
begin
    perform share_scheduling();
    perform from live where run_id = seen_waiter for no key update;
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
create or replace function keep_signal(run text, signal text, decided text, detail json)
returns boolean language plpgsql as $$
begin
    perform share_scheduling();
    perform from live where run_id = run for no key update;  -- as a commit that opens a wait does
    if not found or exists (
        select from waits
        where run_id = run and kind = 'signal' and name = signal and decision is null
            and deadline > now_us()
    ) then
        return false;
    end if;
    insert into signals (run_id, name, decision) values (run, signal, decided);
    perform add_note(run, 'signalled', detail), withdraw_interrupt(run);
    return true;
end $$;
