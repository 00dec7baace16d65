-- Who may work, and what becomes of runs whose worker or agent is gone.

-- A call follows the commit that stores its attempt, and every such commit updates its worker's
-- row. So nothing is called from a schema that was restored, even under a running worker.
create or replace function require_checked_stores() returns trigger language plpgsql as $$
declare
    own environment;
begin
    select * into own from environment;
    if not found then
        return new;
    end if;
    if own.home <> 'environment'::regclass or exists (select from refusals where id = own.id) then
        raise exception 'the stores do not belong together'
        using errcode = case tg_op when 'INSERT' then '57P03' else 'KL001' end;
    end if;
    if own.server_started_at is distinct from pg_postmaster_start_time() then
        raise exception 'the database has restarted, and has yet to be compared with Kafka'
        using errcode = '57P03';
    end if;
    return new;
end $$;

-- Moves whenever a run is admitted or stores a step.
create or replace function journal_activity() returns text language sql as $$
    select coalesce(pg_sequence_last_value(pg_get_serial_sequence('journal', 'n')::regclass), 0)
        ::text
$$;

-- End these workers' leases, and make their runs ready for others.
create or replace function release_workers(ids bigint[]) returns void language plpgsql as $$
begin
    perform lose_workers(ids, '{}');
end $$;

-- The same, with what their node knows of the cause, for each run's journal.
create or replace function lose_workers(ids bigint[], cause jsonb)
returns void language plpgsql as $$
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
            note('lease_lost', (
                jsonb_build_object('worker', lost.id, 'last_seen', lost.renewed_at) || cause
            )::json)
        from freed;
    end loop;
    perform wake_workers();
end $$;

create or replace function take_over_expired() returns void language plpgsql as $$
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

-- When a deployment's last worker left. With no worker, it tells which agents were deployed last.
create or replace function note_departure() returns trigger language plpgsql as $$
begin
    update deployments set left_at = now_us() where id = old.deployment;
    return null;
end $$;

-- Quarantine some of the runs of agents that the active deployment has under none of their names. A
-- run that has started is left alone while its own deployment has a worker. Returns those it took.
create or replace function quarantine_removed(agents text[]) returns setof text
language plpgsql as $$
declare
    reasons constant json := '["its agent was removed"]';
    live_deployments text[] := array(select deployment from workers where not draining);
    removed text[] := array(
        select name from unnest(agents) name where not exists (
            select from deployed_agents a
            join workers w using (deployment) join workers_following_renames f on f.worker = w.id
            where a.deployment = (select active_deployment()) and a.agent = any (names_of(name))
        )
    );
    candidates text[] := array(  -- found before the lock is taken, because no index leads to them
        select run_id from live
        where agent = any (removed) and quarantine is null and owner is null
            and (deployment is null or deployment <> all (live_deployments))
        limit 500
    );
begin
    if cardinality(candidates) = 0 then
        return;
    end if;
    perform lock_scheduling();
    return query with quarantined as (
        update live l set quarantine = reasons::text
        where run_id = any (candidates) and quarantine is null and owner is null and not exists (
            select from deployed_agents a
            where deployment = coalesce((select active_deployment()), deployment) and (
                agent = l.agent or agent = any (names_of(l.agent collate "default")) and (
                    (select active_deployment()) is null or exists (
                        select from workers w join workers_following_renames f on f.worker = w.id
                        where w.deployment = a.deployment
                    )
                )
            )
        )
        returning run_id
    )
    insert into journal (run_id, body)
    select run_id, note('quarantined', json_build_object('reasons', reasons))
    from quarantined returning run_id;
end $$;
