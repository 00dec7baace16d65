-- name: list_runs
-- A branch for each index, so that a rare status is found without reading the common ones.
with candidates as not materialized (
    select *, null::bigint as ended_at, null::text as error from live
    where (%(agent)s::text is null or agent = %(agent)s)
        and (%(lanes)s::text[] is null or lane = any (%(lanes)s))
        and (%(before)s::text is null or run_id < %(before)s)
)
(
    select run_id, agent as agent_name, key, 'queued' as status, created_at, started_at, ended_at,
        error
    from candidates
    where coalesce(%(status)s, 'queued') = 'queued' and started_at is null and quarantine is null
    order by run_id desc limit %(limit)s
) union all (
    select run_id, agent, key, 'running', created_at, started_at, ended_at, error from candidates
    where coalesce(%(status)s, 'running') = 'running' and state = 'running' and owner is not null
    order by run_id || '' desc limit %(limit)s
) union all (
    select run_id, agent, key, 'waiting', created_at, started_at, ended_at, error from candidates
    where coalesce(%(status)s, 'waiting') = 'waiting'
        and started_at is not null and state <> 'running' and quarantine is null
    order by run_id desc limit %(limit)s
) union all (
    select run_id, agent, key, 'quarantined', created_at, started_at, ended_at, error
    from candidates
    where coalesce(%(status)s, 'quarantined') = 'quarantined' and quarantine is not null
    order by run_id desc limit %(limit)s
) union all (
    select run_id, agent, key, status, created_at, started_at, null, null from ending_runs
    where (%(status)s::text is null or status = %(status)s)
        and (%(agent)s::text is null or agent = %(agent)s)
        and (%(lanes)s::text[] is null or lane = any (%(lanes)s))
        and (%(before)s::text is null or run_id < %(before)s)
    order by run_id || '' desc limit %(limit)s
) union all (
    select run_id, agent, key, status, created_at, started_at, ended_at, error from ended
    where (%(status)s::text is null or status = %(status)s)
        and run_id not in (select run_id from pending_finishes)
        and (%(agent)s::text is null or agent = %(agent)s)
        and (%(lanes)s::text[] is null or lane = any (%(lanes)s))
        and (%(before)s::text is null or run_id < %(before)s)
    order by run_id desc limit %(limit)s
)
order by run_id desc limit %(limit)s;

-- name: list_retriable
select run_id from ended
where status = 'failed' and agent = any ((select names_of(%(agent)s))::text[])
    and ended_at >= %(since)s and retried_as is null
order by run_id limit %(limit)s;

-- name: list_quarantined
select run_id, agent as agent_name, key, quarantine, created_at from live
where quarantine is not null
    and (%(agent)s::text is null or agent = any ((select names_of(%(agent)s))::text[]))
    and (%(before)s::text is null or run_id < %(before)s)
order by run_id desc limit %(limit)s;

-- name: list_outdated
-- An agent's suspended runs whose plan the active deployment has changed.
with plans as materialized (
    select deployment, (definition::json -> 'plan')::text as plan from deployed_agents
    where agent = any ((select names_of(%(agent)s))::text[])
)
select run_id from live
where agent = any ((select names_of(%(agent)s))::text[])
    and started_at is not null and state <> 'running' and owner is null and quarantine is null
    and deployment in (
        select old.deployment from plans old, plans new
        where new.deployment = (select active_deployment()) and old.plan <> new.plan
    )
order by run_id limit %(limit)s;
