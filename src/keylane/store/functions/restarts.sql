-- Restarts. The worker decides whether a run makes way: `engine/restarts/rules.py` has the rules.

-- Tell a run that a newer event waits. It locks that run's row alone, and is safe to repeat.
-- Returns whether the run has yet to start, in which case the caller ends it.
--
-- The note is for the run's next worker. The request is for its present one, and an older worker
-- passes over both. An operator's request goes first.
create or replace function interrupt_run(run text, successor text) returns boolean
language plpgsql as $$
declare
    found_run live;
    moment bigint;
begin
    perform share_scheduling();
    select * into found_run from live where run_id = run for no key update;
    if not found or found_run.quarantine is not null or exists (
        select from waits where run_id = run and kind in ('approval', 'signal') and decision is null
    ) or exists (select from signals where run_id = run)
    or exists (select from ended where run_id = successor) then  -- an operator was quicker
        return false;
    end if;
    moment := now_us();
    update live set request = concat_ws(' ', 'restart', successor, moment)
    where run_id = run and (request is null or starts_with(request, 'restart'));
    perform add_note(run, 'interrupted', json_build_object('run_id', successor));
    if found_run.started_at is null then
        return true;
    end if;
    perform deliver_mail(run);
    return false;
end $$;

-- The run goes on with its events: its successor was cancelled, or it has a signal to act on.
create or replace function withdraw_interrupt(run text) returns void language plpgsql as $$
begin
    perform share_scheduling();
    update live set request = 'restart' where run_id = run and starts_with(request, 'restart ');
    if found then
        perform add_note(run, 'interrupt_withdrawn', '{}'), deliver_mail(run);
    end if;
end $$;
