-- name: lock_migrations
select pg_advisory_xact_lock(hashtext(%(schema)s), 0);

-- name: schema_exists
select exists (select from pg_namespace where nspname = %(schema)s);

-- name: create_migrations
create table if not exists migrations (version integer primary key, applied_at timestamptz not null);

-- name: schema_version
select greatest(max(version), 0), -least(min(version), 0) from migrations;

-- name: record_migrations
insert into migrations select unnest(%(versions)s::integer[]), now();

-- name: make_way_for_migrations
-- Workers take the scheduling lock before any table, so a migration does too. Everyone queues
-- behind a wait for a table, as for one that is being dumped, so that wait is kept short.
select pg_advisory_xact_lock(hashtext(current_schema()), 1);
select set_config('lock_timeout', '500', true);

-- name: misplaced_tables
-- Behind a pooler that dropped `options`, the first release made its tables in the default schema.
select nspname from pg_class c join pg_namespace n on n.oid = c.relnamespace
where relname in ('migrations', 'journal', 'dispatch_positions', 'deployed_agents')
    and nspname not like 'keylane\_%' and pg_has_role(c.relowner, 'usage')
group by nspname having count(*) = 4;

-- name: valid_indexes
select array(
    select name from unnest(%(names)s::text[]) name
    join pg_index on indexrelid = to_regclass(name) where indisvalid
);

-- name: try_index_lock
select pg_try_advisory_lock(hashtext(current_schema()), 15);
