-- The environment that this schema belongs to. Its topics carry the same id.
create table environment (
    only_row boolean primary key default true check (only_row),
    id text not null,
    home oid not null,  -- this table's own oid, which a dump does not keep
    beat bigint not null default 0,
    confirmed bigint not null default 0,  -- the highest beat that Kafka is known to have
    activity text not null default '',  -- how far runs had written at the last beat
    restored_at bigint,  -- when `keylane recover` last took calls to have been forgotten
    results_since bigint not null default 0,  -- earlier results were written, and then lost
    server_started_at timestamptz  -- when the server that was last compared with Kafka had started
);

-- Why the schema may not be used with the topics that have this id.
create table refusals (
    id text primary key,
    reason text not null
);

-- Moves whenever a run is admitted or stores a step.
create function journal_activity() returns text language sql as $$
    select coalesce(pg_sequence_last_value(pg_get_serial_sequence('journal', 'n')::regclass), 0)::text
$$;

-- A call follows the commit that stores its attempt, and every such commit updates its worker's
-- row. So nothing is called from a schema that was restored, even under a running worker.
create function require_checked_stores() returns trigger language plpgsql as $$
declare
    own environment;
begin
    select * into own from environment;
    if not found then
        return new;
    end if;
    if own.home <> 'environment'::regclass or exists (select from refusals where id = own.id) then
        raise exception 'the stores do not belong together'
        using errcode = case tg_op when 'INSERT' then '57P03' else 'KL001' end;
    end if;
    if own.server_started_at is distinct from pg_postmaster_start_time() then
        raise exception 'the database has restarted, and has yet to be compared with Kafka'
        using errcode = '57P03';
    end if;
    return new;
end $$;

create trigger require_checked_stores before insert or update of batch on workers
for each row execute function require_checked_stores();
