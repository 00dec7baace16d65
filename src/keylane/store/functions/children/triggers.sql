-- A trigger stops waiting for a child that asks for approval, so `settle_child` wakes its parent.

create or replace function write_child_approvals(runs text[], data text[]) returns void
language plpgsql as $$
begin
    insert into child_news (due, id)
    select now_us(), id from children where holder = any (runs) and answer is null;
    perform wake_workers();
end $$;

create or replace function has_open_approval(run text) returns boolean
language plpgsql stable as $$
begin
    return exists (
        select from waits
        where run_id = run and kind = 'approval' and decision is null and outlives is not true
    );
end $$;
