-- name: read_renames
select agent, original from renamed_agents;

-- name: deployed_names
-- The one that runs, or ran last, comes first, also after a rollback.
select array_agg(agent) from deployed_agents join deployments d on d.id = deployment
group by d.id
order by d.id = (select active_deployment()) desc, d.left_at desc nulls last, d.introduced_at desc;

-- name: record_renames
insert into renamed_agents select * from json_each_text(%(originals)s::json) order by 1
on conflict (agent) do update set original = excluded.original;

-- name: record_deployed_renames
insert into deployed_renames select %(deployment)s, * from json_each_text(%(renames)s::json)
on conflict do nothing;

-- name: note_renames
-- Routers may have a rename that no worker ever gets. What a worker has recorded stands.
insert into renamed_agents select * from json_each_text(%(originals)s::json) order by 1
on conflict do nothing;
