-- The worker that keeps a suspended run in memory. It is only a hint: the run has no owner.
alter table live add column keeper bigint;
create index live_resting on live (keeper) where keeper is not null and state <> 'waiting';
create or replace view woken_runs as
    select * from live where state = 'ready' and quarantine is null and (started_at is null) is false;

-- True once its run has taken its decision, or has withdrawn it.
alter table waits add column taken boolean;
create index waits_to_take on waits (waiter) where decision is not null and taken is null;
create index waits_for_signals on waits (run_id, name, opened_at)
where kind = 'signal' and decision is null;
