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
