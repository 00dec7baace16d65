-- name: matching_runs
-- Part of other queries: the id and the status of the runs that a filter finds, up to `limit` from
-- each branch. They are planned with their values, so what a filter leaves out costs nothing.
with alarmed as materialized (  -- as in `unresolved_runs`, which would read every failure twice
    select split_part(id, ' ', 1) as run_id, split_part(id, ' ', 2) as agent from verdicts
    where verdict in ('uncertain_effect', 'false_success', 'stuck', 'uncertain')
        and not acknowledged and coalesce(claimed_at, 0) <= (select now_us()) - 60000000
), candidates as not materialized (
    select run_id, agent, status, resolved_by, acknowledged from ended
    where run_id >= %(low)s and run_id < %(high)s
        and created_at >= %(since)s and created_at < %(until)s
        and (%(status)s::text is null or status = %(status)s)
        and (%(agents)s::text[] is null or agent = any (%(agents)s))
        and (%(lanes)s::text[] is null or lane = any (%(lanes)s))
        and (%(tenant)s::text is null or tenant = %(tenant)s)
        and (%(ids)s::text[] is null or run_id = any (%(ids)s))
        and (%(deployment)s::text is null or deployment = %(deployment)s)
        and (%(failed_since)s::bigint is null or status = 'failed' and ended_at >= %(failed_since)s)
        and (%(error)s::text is null
            or error is not null and strpos(case  -- a database's locale may know only ASCII's cases
                when %(capitals)s = '' then lower(error_text(error))
                else translate(lower(error_text(error)), %(capitals)s, %(small)s)
            end, translate(lower(%(error)s), %(capitals)s, %(small)s)) > 0)
        and (%(cause)s::text is null
            or status = 'failed' and coalesce(cause, cause_of(error)) = %(cause)s)
        and run_id not in (select run_id from pending_finishes)
), open as not materialized (
    select * from (
        select run_id, agent, lane, tenant, created_at, deployment,
            case
                when quarantine is not null then 'quarantined'
                when state = 'running' then 'running'
                when started_at is null then 'queued'
                else 'waiting'
            end as status
        from live
        where case %(status)s::text  -- each as its index has it
            when 'queued' then started_at is null and quarantine is null
            when 'running' then state = 'running' and owner is not null
            when 'waiting' then started_at is not null and state <> 'running' and quarantine is null
            when 'quarantined' then quarantine is not null
            else %(status)s::text is null
        end
        union all
        select r.run_id, r.agent, r.lane, e.tenant, r.created_at, e.deployment, r.status
        from ending_runs r join ended e using (run_id)
        where %(status)s::text is null or r.status = %(status)s
    ) runs
    where %(error)s::text is null and %(cause)s::text is null and %(failed_since)s::bigint is null
        and (%(before)s::text is null or run_id < %(before)s)
        and created_at >= %(since)s and created_at < %(until)s
        and (%(agents)s::text[] is null or agent = any (%(agents)s))
        and (%(lanes)s::text[] is null or lane = any (%(lanes)s))
        and (%(tenant)s::text is null or tenant = %(tenant)s)
        and (%(ids)s::text[] is null or run_id = any (%(ids)s))
        and (%(deployment)s::text is null or deployment = %(deployment)s)
        and (not %(unresolved)s or (run_id, agent) in (select * from alarmed))
)
(
    select run_id, status from open
    order by case when %(ordered)s then run_id end desc limit %(limit)s
) union all (
    select run_id, status from candidates
    where %(shelf_agents)s::text[] is null
        and (not %(unresolved)s or status = 'failed' and resolved_by is null and not acknowledged)
    order by case when %(ordered)s then run_id end desc limit %(limit)s
) union all (
    select c.run_id, status from alarmed a, lateral (
        select * from candidates where run_id = a.run_id offset 0
    ) c
    where %(unresolved)s and %(status)s::text is distinct from 'failed'
        and %(cause)s::text is null and c.agent = a.agent
        and status <> 'failed' and resolved_by is null
        and (%(agents)s::text[] is null or a.agent = any (%(agents)s))
) union all (
    -- Filters that are each common and together rare would read a whole index of one of them.
    select found.run_id, s.status
    from unnest(
        %(shelf_deployments)s::text[], %(shelf_agents)s::text[], %(shelf_statuses)s::text[]
    ) s(deployment, agent, status), lateral (
        select run_id from ended
        where deployment = s.deployment and agent = s.agent and status = s.status
            and run_id collate "POSIX" >= %(low)s and run_id collate "POSIX" < %(high)s
            and created_at >= %(since)s and created_at < %(until)s
            and run_id not in (select run_id from pending_finishes)
        order by run_id collate "POSIX" desc limit (select %(limit)s::bigint)
    ) found
)

-- name: list_runs
select m.run_id, m.status, coalesce(l.agent, e.agent) as agent_name, coalesce(l.key, e.key) as key,
    coalesce(l.tenant, e.tenant) as tenant, coalesce(l.created_at, e.created_at) as created_at,
    coalesce(l.started_at, e.started_at) as started_at,
    nullif(nullif(coalesce(l.deployment, e.deployment), ''), '?') as deployment,
    shown.ended_at, shown.error, shown.retried_as, shown.resolved_by
from (select * from ({matching_runs}) m order by run_id desc limit %(limit)s) m
left join live l using (run_id) left join ended e using (run_id)
left join ended shown on shown.run_id = m.run_id and shown.status = m.status
order by m.run_id desc;

-- name: count_matching_runs
select count(*) from (select from ({matching_runs}) m limit %(limit)s) counted;

-- name: list_shelves
-- Each deployment, agent and status that ended runs have together, by a step through the index.
with recursive shelves as (
    (select deployment, agent, status from ended order by 1, 2, 3 limit 1)
    union all
    select next.* from shelves s, lateral (
        select deployment, agent, status from ended
        where (deployment, agent, status) > (s.deployment, s.agent, s.status)
        order by 1, 2, 3 limit 1
    ) next
)
select * from shelves;

-- name: ids_out_of_time
-- The first and the last id of the ended runs in a span whose ids do not tell their time.
select min(run_id || '') as first, max(run_id || '') as last from ended
where created_at >= %(since)s and created_at < %(until)s
    and run_id not between lpad(to_hex(created_at - 60000000), 14, '0')
        and lpad(to_hex(created_at + 60000000), 14, '0');

-- name: has_runs
select exists (select from runs where agent = %(agent)s)
    or exists (select from runs where lane = any (%(lanes)s));

-- name: has_tenant
select exists (select from ended where tenant = %(tenant)s)
    or exists (select from live where tenant = %(tenant)s);

-- name: deployment_ids
select id from deployments;

-- name: read_older_runs
-- The failed ones first, whose causes the overview needs.
with older as (
    (select run_id, started_at from ended where deployment = '?' and status = 'failed')
    union all
    (select run_id, started_at from ended where deployment = '?' and status <> 'failed')
    limit %(limit)s
)
select run_id, array(
    select body from journal where run_id = older.run_id and started_at is not null order by n
) as bodies
from older;

-- name: has_older_runs
select true from ended where deployment = '?' order by agent, status limit 1;

-- name: complete_older_runs
-- It skips what another has locked, so that it is never part of a deadlock.
update ended e
set deployment = o.deployment, cause = case when status = 'failed' then cause_of(error) end
from unnest(%(ids)s::text[], %(deployments)s::text[]) o(run_id, deployment)
where e.run_id = o.run_id and e.run_id = any (array(
    select run_id from ended where run_id = any (%(ids)s) for no key update skip locked
));

-- name: list_failures
-- A renamed agent's are one group, under the name that its newest run has.
with named as (
    select agent, coalesce(cause, cause_of(error)) as cause, count(*) as runs,
        max(ended_at) as failed_at, max(run_id) as run_id, count(case
            when retried_as is null then null
            when exists (  -- which is quicker to ask than the function
                select from ended where run_id = e.retried_as collate "C" and status = 'cancelled'
                offset 0
            ) then standing_link(retried_as)
            else retried_as
        end) as retried
    from ended e
    where status = 'failed' and resolved_by is null and not acknowledged
        and (%(agents)s::text[] is null or agent = any (%(agents)s))
        and (%(tenant)s::text is null or tenant = %(tenant)s)
        and run_id not in (select run_id from pending_finishes)
    group by 1, 2
), grouped as materialized (
    select cause, sum(runs)::bigint as runs, sum(retried)::bigint as retried,
        max(failed_at) as failed_at, max(run_id) as run_id
    from named left join renamed_agents using (agent) group by coalesce(original, agent), cause
)
select page.*, e.agent as agent_name, e.error, totals.*
from (select count(*) as groups, coalesce(sum(runs), 0)::bigint as failures from grouped) totals
left join (
    select * from grouped order by runs desc, run_id desc limit %(limit)s offset %(offset)s
) page on true
left join ended e using (run_id)
order by runs desc, run_id desc;

-- name: list_costs
with grouped as materialized (
    select tenant, count(*) as runs, sum(used[1])::bigint as input_tokens,
        sum(used[2])::bigint as output_tokens, round(sum(used[3]), 12)::float8 as cost,
        sum(used[4])::bigint as unpriced_requests
    from ended
    where used is not null and ended_at >= %(since)s and ended_at < %(until)s
        and (%(agents)s::text[] is null or agent = any (%(agents)s))
        and (%(tenant)s::text is null or tenant = %(tenant)s)
    group by tenant
)
select page.*, total.tenants from (select count(*) as tenants from grouped) total
left join (
    select * from grouped order by cost desc, input_tokens desc, tenant
    limit %(limit)s offset %(offset)s
) page on true
order by cost desc, input_tokens desc, tenant;

-- name: count_quarantined
select count(*) from (
    select from live where quarantine is not null
        and (%(agent)s::text is null or agent = any ((select names_of(%(agent)s))::text[]))
        and (%(tenant)s::text is null or tenant = %(tenant)s)
    limit %(limit)s
) counted;

-- name: list_quarantined
select run_id, agent as agent_name, key, tenant, quarantine, created_at from live
where quarantine is not null
    and (%(agent)s::text is null or agent = any ((select names_of(%(agent)s))::text[]))
    and (%(tenant)s::text is null or tenant = %(tenant)s)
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
