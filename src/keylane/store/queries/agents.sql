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

-- name: read_room
with known as materialized (select names_of(%(agent)s) as names), having_it as materialized (
    select deployment, slots from deployed_agents, known where agent = any (names)
)
select (
    select count(*) from workers
    where expires_at >= now_us() and deployment in (select deployment from having_it)
) as workers,
    exists (select from paused_agents where agent = any (names)) as paused,
    coalesce((
        select slots from having_it join deployments d on d.id = deployment
        order by deployment = (select active_deployment()) desc, introduced_at desc limit 1
    ), 0) as slots,
    (
        select count(*) from live
        where agent = any (names) and state = 'running' and owner is not null
    ) as used
from known;

-- name: read_start_hold
select * from start_hold(%(agent)s, %(turn)s, %(fresh)s);

-- name: read_quiet_times
-- When each debounce ends. That is near the end of the row of the run's newest event.
select run_id, quiet_at, quiet_at > now_us() as ahead
from unnest(%(ids)s::text[]) run(run_id), lateral (
    select substring(right(body, 200) from '"quiet_at":(\d+)(?:,"seen":\[[^]]*\])?}$')::bigint
    from journal j where j.run_id = run.run_id and left(body, 20) ~ '^\{"type":"(admit|append)"'
    order by n desc limit 1
) newest(quiet_at)
where quiet_at is not null;

-- name: read_unstarted
-- An agent's runs that have not started, by the limit that holds their tenant back, or else the
-- tenant of their lane's first run.
with tenants as materialized (
    select agent, turn, case when turn is not null and state <> 'ready' then (
            select case when state = 'ready' and started_at is null then nullif(turn, l.turn) end
            from live where lane = l.lane order by seq limit 1
        ) end as behind,
        count(*) as runs, min(created_at) as oldest,
        min(run_id) filter (where state = 'ready') as ready,
        count(*) filter (
            where state = 'held'
                and not exists (select from live where lane = l.lane and seq < l.seq offset 0)
        ) as held_first
    from live l where agent = any (%(agents)s) and started_at is null and quarantine is null
    group by 1, 2, 3
)
select agent, coalesce(
        case when turn is not null then (start_hold(agent, turn, true)).reason end,
        case when behind is not null then (start_hold(agent, behind, true)).reason end
    ) as reason,
    sum(runs)::bigint as runs, sum(held_first)::bigint as held_first, min(ready) as ready,
    round((now_us() - min(oldest)) / 1e6, 3)::float8 as seconds
from tenants group by 1, 2;

-- name: list_held_first
-- The oldest runs that only the scheduler holds back.
select run_id, agent from live l
where agent = any (%(agents)s) and state = 'held' and quarantine is null
    and not exists (select from live where lane = l.lane and seq < l.seq offset 0)
order by run_id limit %(limit)s;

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
with ending as materialized (select * from ending_runs), busy as (
    select lane, count(*) filter (where started_at is null and quarantine is null) as waiting
    from live
    where key is not null
        and (%(agent)s::text is null or agent = any ((select names_of(%(agent)s))::text[]))
    group by lane
    union all
    select lane, count(*) filter (where started_at is null) from ending e
    where (%(agent)s::text is null or agent = any ((select names_of(%(agent)s))::text[]))
        and not exists (select from live where lane = e.lane)
    group by lane
    order by waiting desc, lane limit %(limit)s offset %(offset)s
)
select busy.lane as lane_id, head.agent as agent_name, head.key, head.run_id, head.state,
    head.quarantine, head.started_at, head.turn, shown.status, busy.waiting,
    head.state = 'waiting' and head.run_id in (select run_id from limit_waiters) as in_line,
    case when shown.status <> 'queued' then head.run_id end as active_run_id,
    case when shown.status <> 'queued' then
        round(greatest(0, now_us() - coalesce(head.started_at, head.created_at)) / 1e6, 3)::float8
    end as active_seconds,
    round(greatest(0, now_us() - queue.oldest) / 1e6, 3)::float8 as oldest_wait_seconds,
    coalesce(queue.next, '{}') as next
from busy, lateral (
    (
        select agent, key, run_id, null as status, state, quarantine, created_at, started_at, turn
        from live where lane = busy.lane order by seq limit 1
    )
    union all
    select agent, key, run_id, status, null, null, created_at, started_at, null from ending
    where lane = busy.lane
    order by status nulls first limit 1
) head, lateral (
    select coalesce(head.status, (select status from runs where run_id = head.run_id)) as status
    offset 0
) shown, lateral (
    select min(created_at) as oldest, array_agg(run_id order by seq) as next from (
        select run_id, seq, created_at from live
        where lane = busy.lane and started_at is null and quarantine is null order by seq limit 5
    ) first
) queue
order by busy.waiting desc, busy.lane;

-- name: count_lanes
select count(*) from (
    select lane from live
    where key is not null
        and (%(agent)s::text is null or agent = any ((select names_of(%(agent)s))::text[]))
    union
    select lane from ending_runs
    where %(agent)s::text is null or agent = any ((select names_of(%(agent)s))::text[])
) busy;

-- name: count_deployments
select count(*) from deployments;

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
