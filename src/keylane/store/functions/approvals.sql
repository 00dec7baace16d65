-- Approvals that outlive their runs.

-- Store a decision with all that follows from it. `linked` is null for a withdrawal. The row's
-- decision is `seen`, which a cancel or an older node may have stored with nothing following.
create or replace function follow_approval(
    seen_token text, seen text, decided text, action text, detail json, linked text, outgoing bytea
) returns boolean language plpgsql as $$
declare
    run text;
begin
    perform share_scheduling();  -- an erasure that begins later finds the linked run
    update waits set decision = decided, linked_run = linked, taken = true,
        call = case when linked is not null then call end
    where token = seen_token and call is not null and linked_run is null
        and decision is not distinct from seen
        and (seen is not null or action = 'withdrawn' or (deadline <= now_us()) = (action = 'expired'))
        and (linked is null or not exists (select from erased_runs where run_id = waiter))
    returning waiter into run;
    if not found then
        return false;
    end if;
    perform add_note(run, action, detail) where seen is null;
    insert into outbox (parcel) values (outgoing);
    return true;
end $$;
