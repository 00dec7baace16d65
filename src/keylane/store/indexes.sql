-- Indexes on the tables that grow with the runs. Only speed depends on them, so a large table gets
-- its own while the work goes on. A changed definition needs a new name.

create index ended_by_short_id on ended (right(run_id, 10));

create index journal_by_event_id on journal (event_id_of(body))
where starts_with(body, '{"type":"admit"') and event_id_of(body) is not null;

create index sessions_by_key on sessions (key);

create index ended_unresolved on ended (run_id)
where status = 'failed' and resolved_by is null and not acknowledged;

create index ended_by_link on ended (retried_as) where retried_as is not null;

create index ended_unread_links on ended (run_id) where retried_as is not null and not link_read;

-- "POSIX" sorts like "C". A query that asks for it can take its order from no other index.
create index ended_by_shelf on ended (deployment, agent, status, run_id collate "POSIX")
include (created_at);

create index ended_with_errors on ended (run_id) where error is not null;

-- A run's id starts with a time. These runs came over a minute before or after it.
create index ended_out_of_time on ended (created_at) include (run_id)
where run_id not between lpad(to_hex(created_at - 60000000), 14, '0')
    and lpad(to_hex(created_at + 60000000), 14, '0');

create index ended_by_tenant on ended (tenant, run_id) where tenant is not null;

-- A tenant's failures may be few among its runs, and among all failures.
create index ended_by_tenant_status on ended (tenant, status, run_id)
where tenant is not null and status <> 'completed';

create index ended_with_usage on ended (ended_at) include (agent, tenant, used)
where used is not null;
