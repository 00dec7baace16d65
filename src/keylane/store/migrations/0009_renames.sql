-- A run keeps the name under which it was admitted, and belongs to whichever agent of a deployment
-- has the same original name. No table is altered, so running workers are not held up.

-- Every name that is part of a rename, the original one included.
create table renamed_agents (
    agent text primary key,
    original text not null
);

create index renamed_agents_by_original on renamed_agents (original);

-- What each deployment's `renamed_from` said.
create table deployed_renames (
    deployment text not null references deployments on delete cascade,
    earlier text not null,
    agent text not null,
    primary key (deployment, earlier)
);

-- A worker of 0.1.0 is not in here. It would fail on a run with a name that its project lacks.
create table workers_following_renames (
    worker bigint primary key references workers on delete cascade
);

-- All the names of the agent that has this one.
create function names_of(name text) returns text[] language plpgsql stable as $$
begin
    return coalesce((
        select array_agg(other.agent)
        from renamed_agents own join renamed_agents other using (original) where own.agent = name
    ), array[name]);
end $$;

-- As before, but an agent that the active deployment has under another name was not removed.
create or replace function quarantine_removed(agents text[]) returns setof text language plpgsql as $$
declare
    reasons constant json := '["its agent was removed"]';
    manned text[] := array(select deployment from workers where not draining);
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
    select run_id, note('quarantined', json_build_object('reasons', reasons)) from held
    returning run_id;
end $$;
