-- End these workers' leases, and make their runs ready for others.
create function release_workers(ids bigint[]) returns void language plpgsql as $$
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
            note('lease_lost', json_build_object('worker', lost.id, 'last_seen', lost.renewed_at))
        from freed;
    end loop;
    perform wake_workers();
end $$;

create function take_over_expired() returns void language plpgsql as $$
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

-- Quarantine some of the runs of agents that the active deployment does not have. A run that has
-- started is left alone while its own deployment has a worker. Returns those it took.
create function quarantine_removed(agents text[]) returns setof text language plpgsql as $$
declare
    reasons constant json := '["its agent was removed"]';
    manned text[] := array(select deployment from workers where not draining);
    candidates text[] := array(  -- found before the lock is taken, because no index leads to them
        select run_id from live
        where agent = any (agents) and quarantine is null and owner is null
            and (deployment is null or deployment <> all (manned))
        limit 500
    );
begin
    if cardinality(candidates) = 0 then
        return;
    end if;
    perform lock_scheduling();
    return query with held as (
        update live l set quarantine = reasons::text
        where run_id = any (candidates) and quarantine is null and owner is null and not exists (
            select from deployed_agents
            where agent = l.agent and deployment = coalesce((select active_deployment()), deployment)
        )
        returning run_id
    )
    insert into journal (run_id, body)
    select run_id, note('quarantined', json_build_object('reasons', reasons)) from held
    returning run_id;
end $$;
