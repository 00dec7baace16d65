-- Which runs take turns, as agents gain and lose the fields that ask for it. See turns.sql.

create or replace function flow_of(name text) returns text language plpgsql stable as $$
begin
    return coalesce((select original from renamed_agents where agent = name collate "default"), name);
end $$;

-- For `live.turn`. A tenant may be a person, so its name stays in the rows of its runs.
create or replace function turn_of(agent text, tenant text)
returns text language plpgsql stable as $$
begin
    return (
        select flow || ' '
            || left(encode(sha256(convert_to(flow || coalesce(tenant, ''), 'UTF8')), 'base64'), 22)
        from flows where flow = flow_of(agent) collate "C"
    );
end $$;

-- The agents that take turns in some worker's deployment.
create or replace function wanted_flows()
returns table (flow text, names text[], terms jsonb) language sql stable as $$
    select distinct on (1) flow_of(agent), array(select unnest(names_of(agent)) order by 1), terms
    from deployed_agents
    where terms is not null and deployment in (select deployment from workers)
$$;

create or replace function active_terms(name text) returns jsonb language plpgsql as $$
begin
    return (
        select terms from deployed_agents
        where deployment = (select active_deployment()) and agent = any (names_of(name)) limit 1
    );
end $$;

-- Give a turn to the runs that were admitted before their agent took turns, or had its new name.
-- A worker calls this before its first claim.
create or replace function open_flows() returns void language plpgsql as $$
declare
    wanted record;
begin
    if not exists (select flow, names from wanted_flows() except select flow, names from flows) then
        return;
    end if;
    perform lock_scheduling();
    for wanted in
        select * from wanted_flows() w
        where not exists (select from flows f where (f.flow, f.names) = (w.flow, w.names))
    loop
        insert into flows (flow, names, terms) values (wanted.flow, wanted.names, wanted.terms)
        on conflict (flow) do update set names = excluded.names;
        update live set turn = turn_of(agent, tenant)
        where agent = any (wanted.names) and not starts_with(coalesce(turn, ''), wanted.flow || ' ');
        insert into stale_turns (flow, turn)
        select wanted.flow, turn from live
        where agent = any (wanted.names) and state in ('ready', 'running')
        group by turn order by min(due);
        perform wake_workers();
    end loop;
end $$;

-- Forget the agents that no longer take turns. With no worker at all, they are expected back.
create or replace function close_flows() returns void language plpgsql as $$
begin
    if exists (select from workers)
        and exists (select flow from flows except select flow from wanted_flows())
    then
        perform lock_scheduling();
        delete from flows where flow not in (select flow from wanted_flows());
        delete from turns where flow not in (select flow from flows);
    end if;
    -- Their runs go on leaving these until they end.
    delete from stale_turns where flow not in (select flow from flows);
end $$;

-- Forget an agent's idle tenants, and follow moves and deploys even while nobody claims.
create or replace function tidy_turns(name text) returns void language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_hashjoin = off
set enable_mergejoin = off set jit = off set enable_sort = off
set plan_cache_mode = force_generic_plan as $$
declare
    f flows;
begin
    if exists (select from stale_turns where flow = name)
        or exists (select from flows where flow = name and terms <> (select active_terms(name)))
        or exists (select from turns where flow = name and idle)
    then
        select * into f from flows where flow = name for no key update;
        if found then
            if f.terms <> active_terms(name) then
                f := change_terms(f, active_terms(name));
            end if;
            perform catch_up(f);
            delete from turns where flow = name and idle;
        end if;
    end if;
end $$;

create or replace function note_stale_turn() returns trigger language plpgsql as $$
declare
    own constant text := coalesce(new.turn, old.turn);
begin
    if (old.state in ('ready', 'running') or new.state in ('ready', 'running'))
        and (old.state, old.quarantine) is distinct from (new.state, new.quarantine)
    then
        insert into stale_turns (flow, turn) values (split_part(own, ' ', 1), own);
    end if;
    return null;
end $$;

-- Triggers, so that no way of moving a run can strand it. Making one locks the table: only once.
do $$
begin
    if not exists (select from pg_trigger where tgrelid = 'live'::regclass and tgname = 'turn_moved')
    then
        create trigger turn_moved after insert or update of state, quarantine on live
        for each row when (new.turn is not null) execute function note_stale_turn();
        create trigger turn_left after delete on live
        for each row when (old.turn is not null) execute function note_stale_turn();
    end if;
end $$;
