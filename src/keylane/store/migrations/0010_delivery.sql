-- Tables are changed in the order in which a running worker's commit locks them.

-- When a deployment's last worker left. With no worker, it tells which agents were deployed last.
create function note_departure() returns trigger language plpgsql as $$
begin
    update deployments set left_at = now_us() where id = old.deployment;
    return null;
end $$;

create trigger departures after delete on workers for each row execute function note_departure();
alter table deployments add column left_at bigint;

-- Under `drop` and `coalesce` it matters to a sender when the scheduler hears of a run's end.
-- A pattern, because the JSON operators refuse a definition that holds a NUL anywhere.
alter table deployed_agents add column dismisses boolean not null
    generated always as (definition ~ '"on_conflict":"(drop|coalesce)"') stored;
create index deployed_agents_dismissing on deployed_agents (agent) where dismisses;

-- A parcel goes to each topic at that topic's own pace, and is deleted when both have it.
--   waits_for  `both`, `commands` or `health`
--   finishes   the runs whose end is not told until `commands` has this parcel
alter table outbox add column waits_for text collate "C" not null default 'both',
    add column finishes text[];
create index outbox_by_topic on outbox (waits_for, id);
create index outbox_finishes on outbox (id) where finishes is not null;

-- Runs that have ended, but whose key the scheduler could still take for busy.
create view pending_finishes as
    select unnest(finishes) collate "C" as run_id from outbox where finishes is not null;

-- They are shown as they were before their end.
create view ending_runs as
    select run_id, agent, lane, key,
        case when started_at is null then 'queued' else 'running' end as status,
        created_at, started_at
    from ended where run_id = any (array(select run_id from pending_finishes));

-- The oldest parcels that each of these topics lacks, up to 1,000 and 8 MB for each.
-- `between` leaves `outbox_by_topic` as the only index with that order. Given `=`, the planner may
-- walk the primary key through the other topic's whole backlog.
create function oldest_parcels(wanted text[])
returns table (parcel_id bigint, body bytea, pending text[], topics text[])
language plpgsql as $$
begin
    return query
    select id, o.parcel, o.finishes, chosen.lacking from (
        select id, array_agg(topic) as lacking from unnest(wanted) topic, lateral (
            select id, sum(size) over (order by id) - size as before from (
                select oldest.* from unnest(array['both', topic]) state, lateral (
                    select id, octet_length(parcel) as size from outbox
                    where waits_for between state and state
                    order by waits_for, id limit 1000
                ) oldest
                order by id limit 1000
            ) merged
        ) sized
        where before < 8000000 group by id
    ) chosen, lateral (select parcel, finishes from outbox where id = chosen.id offset 0) o
    order by id;
end $$;

call pin_plans('oldest_parcels');

-- Note which parcels each topic has taken. `health` has taken those in `in_part` without the
-- receipts of their `finishes`, so it gets them again once `commands` has them.
create function settle_parcels(commands bigint[], health bigint[], in_part bigint[])
returns void language plpgsql as $$
begin
    delete from outbox where id = any (commands || health)
        and (waits_for = 'health' or id = any (commands))
        and (id = any (health) or (waits_for = 'commands' and finishes is null));
    update outbox set waits_for = 'health', finishes = null where id = any (commands);
    update outbox set waits_for = 'commands'
    where id = any (health || in_part) and waits_for || '' = 'both';
end $$;

call pin_plans('settle_parcels');

create function add_parcel(outgoing bytea, endings json) returns void language plpgsql as $$
declare
    pending text[];
begin
    if endings is not null and exists (select from deployed_agents where dismisses) then
        select array_agg(e.run_id) into pending
        from json_to_recordset(endings) e(run_id text), lateral (
            select agent, key from ended where run_id = e.run_id offset 0
        ) run
        where run.key is not null
            and exists (
                select from deployed_agents
                where agent = any (names_of(run.agent collate "default")) and dismisses
            );
    end if;
    insert into outbox (parcel, finishes) values (outgoing, pending);
end $$;

-- Everything that a batch of runs has done since its last commit.
create or replace function apply_changes(
    run_ids text, checkpoints text, opened json, closed json, moves json, endings json,
    outgoing bytea
) returns void language plpgsql as $$
begin
    if run_ids is not null then
        perform append_journal(run_ids, checkpoints);
    end if;
    if opened is not null then
        perform open_waits(opened);
    end if;
    if closed is not null then
        update waits w set decision = c.decision
        from json_to_recordset(closed) c(token text, decision text)
        where w.token = c.token and w.decision is null;
    end if;
    if moves is not null then
        -- A run that asks to wait, but has mail that it has not seen, is ready again at once.
        update live l set
            state = case when m.state = 'waiting' and l.mail > m.mail then 'ready' else m.state end,
            due = case when m.state = 'waiting' and l.mail <= m.mail then m.due else now_us() end,
            owner = case when m.state = 'lingering' then l.owner end,
            quarantine = m.quarantine
        from json_to_recordset(moves) m(
            run_id text, state text, due bigint, mail integer, quarantine text
        )
        where l.run_id = m.run_id;
    end if;
    if endings is not null then
        perform end_runs(endings);
    end if;
    if outgoing is not null then
        perform add_parcel(outgoing, endings);
    end if;
end $$;
