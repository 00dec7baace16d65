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

-- name: resolve_ids
select id, coalesce(d.original, id) from unnest(%(ids)s::text[]) id
left join duplicates d on d.run_id = id
where exists (select from runs where run_id = coalesce(d.original, id));

-- name: read_run
select r.status, l.state, l.owner, l.quarantine, e.retried_as,
    (select nullif(h.run_id, l.run_id) from live h where h.lane = l.lane order by seq limit 1)
        as behind
from runs r left join live l using (run_id) left join ended e using (run_id)
where r.run_id = %(run_id)s;

-- name: read_ended_journals
-- Null for a run whose finish is pending.
select run_id, case when run_id not in (select run_id from pending_finishes)
    then array(select body from journal j where j.run_id = e.run_id order by n) end
from ended e where run_id = any (%(ids)s);

-- name: read_decisions
select token, detail, decision from waits where run_id = %(run_id)s or token = any (%(tokens)s);

-- name: read_secret_schemas
-- From the newest deployment in which the agent has any.
select definition from deployed_agents a join deployments d on d.id = a.deployment
where agent = any ((select names_of(%(agent)s))::text[]) and definition like '%%"secret_schemas":[{%%'
order by introduced_at desc limit 1;

-- name: now
select now_us();

-- name: end_idle_run
select end_idle_run(%s, %s, %s, %s, %s, %s::json, %s::json, %s::json, %s::json, %b);

-- name: request
select request_of_run(%(run_id)s, %(action)s, %(detail)s::json);

-- name: release_quarantine
select release_quarantine(%(run_id)s, %(rows)s, %(action)s, %(detail)s::json);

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

-- name: list_started
select run_id, quarantine is not null as quarantined,
    array(select body from journal j where j.run_id = l.run_id order by n) as bodies, agent
from live l where started_at is not null and run_id > %(after)s order by run_id limit %(limit)s;

-- name: count_unstarted
select agent, count(*) as runs, min(run_id) as run_id from live where started_at is null
group by agent;

-- name: link_run
with marked as (
    update ended set retried_as = %(retry)s where run_id = %(run_id)s and retried_as is null
    returning run_id
), submitted as (insert into outbox (parcel) select %(record)b from marked)
select true, add_note(run_id, %(action)s, %(detail)s::json), wake_workers() from marked;

-- name: list_retriable
select run_id from ended
where status = 'failed' and agent = any ((select names_of(%(agent)s))::text[])
    and ended_at >= %(since)s and retried_as is null
order by run_id limit %(limit)s;

-- name: ask_recheck
with kept as (select run_id, agent from ended where run_id = %(run_id)s for key share),
    asked as (insert into rechecks select * from kept on conflict do nothing)
select true, add_note(run_id, 'recheck', %(detail)s::json), wake_workers('mail') from kept;

-- name: list_waits
select *, token as resume_token, agent as agent_name, name as operation_id from waits
where decision is null and kind = any (%(kinds)s) and (deadline is null or deadline > now_us())
    and (%(agent)s::text is null or agent = any ((select names_of(%(agent)s))::text[]))
    and (%(owners)s::text[] is null or translate(lower(owner), '-.@ ', '____') = any (%(owners)s))
    and (%(after)s::text is null
        or (opened_at, token) > (select opened_at, token from waits where token = %(after)s))
order by opened_at, token limit %(limit)s;

-- name: list_inherited_doubts
select *, token as resume_token, agent as agent_name, name as operation_id from waits
where token = any (%(tokens)s) and kind = 'effect' and decision is null and run_id <> %(run_id)s
order by opened_at, token;

-- name: read_wait
select *, token as resume_token, agent as agent_name from waits where token = %(token)s;

-- name: read_effect
select * from waits where kind = 'effect' and name = %(operation_id)s
order by decision is null desc, opened_at desc limit 1;

-- name: read_signal_wait
select * from waits
where run_id = %(run_id)s and kind = 'signal' and name = %(name)s and decision is null
    and deadline > now_us()
order by opened_at limit 1;

-- name: decide
select decide_wait(%(token)s, %(waiter)s, %(decision)s, %(action)s, %(detail)s::json, %(record)b);

-- name: keep_signal
select keep_signal(%(run_id)s, %(name)s, %(decision)s, %(detail)s::json);

-- name: agent_names
select distinct agent from deployed_agents order by agent;

-- name: list_agents
-- Each agent as the active deployment has it, or else as its newest deployment did.
-- A renamed agent has one row, for the runs of all its names.
with active as (select active_deployment() as id), load as materialized (
    select agent,
        count(*) filter (where state = 'running') as running,
        count(*) filter (where started_at is null and quarantine is null) as queued,
        count(*) filter (where started_at is not null and state <> 'running' and quarantine is null)
            as waiting,
        count(quarantine) as quarantined,
        min(created_at) filter (where started_at is null and quarantine is null) as oldest
    from live group by agent
)
select a.*, total.*, exists (select from paused_agents where agent = any (a.names)) as paused, (
    select count(*) from workers where expires_at >= now_us() and deployment in (
        select deployment from deployed_agents where agent = any (a.names)
    )
) as workers
from (
    select *, names_of(agent_name) as names from (
        select distinct on (coalesce(r.original, agent)) agent as agent_name, definition,
            slots as max_concurrent_runs, deployment,
            coalesce(deployment = active.id, false) as deployed
        from deployed_agents
        left join renamed_agents r using (agent)
        join deployments d on d.id = deployment
        cross join active
        order by coalesce(r.original, agent), deployment = active.id desc, d.introduced_at desc
    ) latest offset 0
) a, lateral (
    select coalesce(sum(running), 0)::bigint as running, coalesce(sum(queued), 0)::bigint as queued,
        coalesce(sum(waiting), 0)::bigint as waiting,
        coalesce(sum(quarantined), 0)::bigint as quarantined,
        round(greatest(0, now_us() - min(oldest)) / 1e6, 3)::float8 as oldest_wait_seconds
    from load where agent = any (a.names)
) total
order by agent_name;

-- name: count_workers
select count(*) as workers from workers where expires_at >= now_us() and deployment in (
    select deployment from deployed_agents where agent = any ((select names_of(%(agent)s))::text[])
);

-- name: none_alive
select exists (select from deployments)
    and not exists (select from workers where expires_at >= now_us());

-- name: pause_agent
-- The lock lets a claim that is under way finish first.
insert into paused_agents select %(agent)s, %(by)s, now_us() from lock_scheduling()
on conflict do nothing;

-- name: resume_agent
with resumed as (delete from paused_agents where agent = any (names_of(%(agent)s)))
select wake_workers();

-- name: list_lanes
-- A lane with no open run is still busy while its last run's finish is pending.
with busy as (
    select lane, count(*) - 1 as waiting from live
    where key is not null
        and (%(agent)s::text is null or agent = any ((select names_of(%(agent)s))::text[]))
    group by lane
    union all
    select distinct lane, 0 from ending_runs e
    where (%(agent)s::text is null or agent = any ((select names_of(%(agent)s))::text[]))
        and not exists (select from live where lane = e.lane)
    order by waiting desc, lane limit %(limit)s offset %(offset)s
), ending as materialized (select * from ending_runs)
select head.agent as agent_name, head.key, head.run_id,
    coalesce(head.status, (select status from runs where run_id = head.run_id)) as status,
    busy.waiting, round(greatest(0, now_us() - (
        select created_at from live where lane = busy.lane order by seq offset 1 limit 1
    )) / 1e6, 3)::float8 as oldest_wait_seconds,
    array(select run_id from live where lane = busy.lane order by seq offset 1 limit 5) as next
from busy, lateral (
    (select agent, key, run_id, null as status from live where lane = busy.lane order by seq limit 1)
    union all
    select agent, key, run_id, status from ending where lane = busy.lane
    order by status nulls first limit 1
) head
order by busy.waiting desc, busy.lane;

-- name: list_deployments
-- A dead worker keeps its row until another takes its runs over.
with alive as materialized (select * from workers where expires_at >= now_us())
select id as deployment, introduced_at,
    coalesce(id = (select active_deployment()), false)
        and exists (select from alive where deployment = d.id and not draining) as active,
    array(select name from alive where deployment = d.id order by id) as workers,
    array(select agent from deployed_agents where deployment = d.id order by agent) as agents,
    (
        select coalesce(json_object_agg(earlier, agent order by earlier), '{}')::text
        from deployed_renames where deployment = d.id
    ) as renamed
from deployments d order by introduced_at desc limit %(limit)s offset %(offset)s;
