-- name: read_ending_runs
select run_id, status from ending_runs where run_id = any (%(ids)s);

-- name: current_agents
-- Every agent that was ever deployed, and whether the deployment that runs, or ran last, has it.
with latest as (
    select coalesce((select active_deployment()), (
        select id from deployments d
        order by exists (select from workers where deployment = d.id) desc,
            left_at desc nulls last, introduced_at desc
        limit 1
    )) as id
)
select agent, bool_or(deployment = latest.id) as current,
    exists (select from workers where not draining and expires_at > now_us()) as running
from deployed_agents, latest group by agent order by agent;
