-- Which runs get the slots of an agent that has a `rate_limit`, a `priority` or a `tenant`.
--
-- `turns` sums up each tenant's runs, so that a claim finds the next tenant in an index, however
-- many are held back. Only the holder of the agent's row in `flows` writes there. Whoever else
-- moves a run leaves a row in `stale_turns`, in the same commit, and the next holder looks again.
-- A claim waits for no lock here, so these routines have no place in the order of locks.

-- Take up to `quota` of the agent's `free` slots, and start the runs. Fresh runs are taken only if
-- `may_start`. `claimed` are already in this answer. The rest is as in `claim`.
create or replace function take_turns(
    me workers, live_deployments text[], agent_name text, runnable text[], terms jsonb,
    may_start boolean, free integer, quota integer, claimed text[],
    out ids text[], out left_over boolean
) language plpgsql as $$
declare
    cap constant integer := terms -> 'cap';
    bytes bigint := bytes_to_send(me.id, claimed);
    f flows;
    t turns;
    run live;
    moment bigint;
    limited_until bigint;
    fresh boolean;  -- whether the agent may start a run now
    oldest turns;
    out_of_turn boolean;
    passed text[] := '{}';  -- runs that others have locked, or will take
    passed_turns text[] := '{}';  -- the tenant of each
    finished text[] := '{}';  -- tenants that have nothing more for this claim
begin
    ids := '{}';
    left_over := false;
    select * into f from flows where flow = flow_of(agent_name) for no key update skip locked;
    if not found then
        left_over := true;
        return;
    end if;
    if f.terms <> terms then
        f := change_terms(f, terms);
    end if;
    perform catch_up(f);

    while free > 0 and cardinality(passed) < 250 loop
        moment := now_us();
        limited_until := case when may_start then start_free_at(f.flow, terms -> 'rate', moment) end;
        fresh := may_start and limited_until is null;
        out_of_turn := false;
        if fresh then
            select * into t from turns
            where flow = f.flow and since is not null and turn <> all (finished)
            order by round, priority desc, place limit 1;
            select * into oldest from turns
            where flow = f.flow and since is not null and turn <> all (finished)
            order by since limit 1;
            if is_owed(f.passes) and oldest.turn <> t.turn and is_overdue(oldest.since, moment) then
                t := oldest;
                out_of_turn := true;
            end if;
        else
            select * into t from turns where flow = f.flow and resumes and turn <> all (finished)
            order by round, priority desc, place limit 1;
        end if;
        exit when t.turn is null;

        run := next_in_turn(
            t.turn, fresh and t.free_at is null, passed,
            is_overdue(t.since, moment) and (is_owed(t.passes) or fresh and is_owed(f.passes))
        );
        if run.run_id is null or t.turn = any (passed_turns)
            and is_at_cap(t.turn, cap - cardinality(array_positions(passed_turns, t.turn)))
        then
            finished := finished || t.turn;
            continue;
        end if;
        free := free - 1;
        -- One that belongs to another deployment, or rests elsewhere, keeps a slot free for that.
        if run.agent = any (runnable) and (
            run.started_at is null or run.deployment = me.deployment
            or me.deployment = live_deployments[1] and run.deployment <> all (live_deployments)
        ) and (run.keeper is null or not is_left_to(run.keeper, me.id, run.due, moment)) then
            bytes := bytes + bytes_to_send(me.id, array[run.run_id]);
            if cardinality(ids) >= quota
                or bytes > max_claim_bytes() and cardinality(claimed || ids) > 0
            then
                left_over := true;
                exit;
            end if;
            perform from live where run_id = run.run_id
                and (state, quarantine, deployment) is not distinct from ('ready', null, run.deployment)
            for no key update skip locked;
            if found then
                perform start_runs(me, array[run.run_id], moment);
                ids := ids || run.run_id;
                if run.started_at is null then
                    perform log_start(f.flow, terms -> 'rate', moment),
                        log_start(t.turn, terms -> 'tenant_rate', moment);
                end if;
                if fresh then
                    f.passes := passes_after(f.passes, oldest.since, run.due, moment);
                end if;
                if not out_of_turn then
                    f.round := greatest(f.round, t.round);
                    t.round := f.round + 1;
                    t.place := moment;
                end if;
                update turns set round = t.round, place = t.place,
                    passes = passes_after(passes, since, run.due, moment)
                where turn = t.turn;
                perform judge_turns(f, array[t.turn]);
                continue;
            end if;
        end if;
        left_over := true;
        passed := passed || run.run_id;
        passed_turns := passed_turns || t.turn;
    end loop;

    if cardinality(ids) > 0 then
        update flows set round = f.round, passes = f.passes where flow = f.flow;
    end if;
    if may_start and free > 0 then
        perform set_config('keylane.turn_due', least(next_turn_due(), coalesce(limited_until, (
            select free_at from turns where flow = f.flow and free_at is not null
            order by free_at limit 1
        )))::text, true);
    end if;
end $$;

create or replace function journal_bytes(ids text[]) returns bigint language plpgsql as $$
begin
    return (select coalesce(sum(octet_length(body)), 0) from journal where run_id = any (ids));
end $$;

-- When a limit that held back a run in this transaction's claim has a place again.
create or replace function next_turn_due() returns bigint language sql as $$
    select nullif(current_setting('keylane.turn_due', true), '')::bigint
$$;

-- Nothing starves: once a run has been ready for ten seconds, nine starts may go past it.
create or replace function is_overdue(since bigint, moment bigint)
returns boolean language sql immutable as $$
    select since <= moment - 10000000
$$;

create or replace function is_owed(passes integer) returns boolean language sql immutable as $$
    select passes >= 9
$$;

create or replace function passes_after(passes integer, oldest bigint, taken bigint, moment bigint)
returns integer language sql immutable as $$
    select case when taken > oldest and is_overdue(oldest, moment) then least(passes + 1, 9) else 0 end
$$;

-- A tenant's next run. Of two with the same priority, one that has started goes first.
create or replace function next_in_turn(own text, fresh boolean, passed text[], by_age boolean)
returns live language plpgsql as $$
declare
    kind boolean;
    best live;
    head live;
begin
    foreach kind in array case when fresh then array[false, true] else array[false] end loop
        if by_age then
            select * into head from live
            where turn = own and state = 'ready' and quarantine is null
                and num_nulls(started_at) = kind::integer and run_id <> all (passed)
            order by due, run_id limit 1;
        else
            select * into head from live
            where turn = own and state = 'ready' and quarantine is null
                and num_nulls(started_at) = kind::integer and run_id <> all (passed)
            order by priority desc, due, run_id limit 1;
        end if;
        if best.run_id is null
            or (case when by_age then head.due < best.due else head.priority > best.priority end)
        then
            best := head;
        end if;
    end loop;
    return best;
end $$;

-- Judge the tenants whose runs have moved, and some of those whose limit has freed. A move that is
-- committed after the first statement leaves its row for the next claim.
create or replace function catch_up(f flows) returns void language plpgsql as $$
declare
    moment constant bigint := now_us();
    stale text[];
begin
    with seen as (delete from stale_turns where flow = f.flow returning turn, n)
    select array_agg(turn order by first) into stale
    from (select turn, min(n) as first from seen group by turn) each;
    perform judge_turns(f, stale || array(
        select turn from turns where flow = f.flow and free_at <= moment order by free_at limit 250
    ));
end $$;

-- Bring these tenants' rows up to date. One that was away or held back joins the current round.
create or replace function judge_turns(f flows, stale text[]) returns void language plpgsql as $$
declare
    own text;
    woken record;
    fresh record;
    t turns;
begin
    foreach own in array stale loop
        select * into woken from ready_in_turn(own, false);
        select * into fresh from ready_in_turn(own, true);
        t := null;
        t.idle := coalesce(woken.since, fresh.since) is null and not is_at_cap(own, 1);
        if t.idle then
            delete from turns where turn = own and round <= f.round;
            update turns set priority = null, since = null, resumes = false, free_at = null,
                idle = true
            where turn = own;
            continue;
        end if;
        if not is_at_cap(own, (f.terms -> 'cap')::integer) then
            t.priority := woken.highest;
            t.since := woken.since;
            t.resumes := woken.since is not null;
            if fresh.since is not null then
                t.free_at := start_free_at(own, f.terms -> 'tenant_rate', now_us());
                if t.free_at is null then
                    t.priority := greatest(t.priority, fresh.highest);
                    t.since := least(t.since, fresh.since);
                end if;
            end if;
        end if;
        insert into turns as was (turn, flow, round, place, priority, since, resumes, free_at, idle)
        values (
            own, f.flow, f.round, now_us(), t.priority, t.since, t.resumes is true, t.free_at, false
        )
        on conflict (turn) do update set round = greatest(was.round, f.round),
            priority = t.priority, since = t.since, resumes = excluded.resumes, free_at = t.free_at,
            idle = false
        where (was.priority, was.since, was.resumes, was.free_at, was.idle)
            is distinct from (t.priority, t.since, excluded.resumes, t.free_at, false);
    end loop;
end $$;

-- The highest priority among a tenant's fresh runs, or its woken ones, and the longest wait.
create or replace function ready_in_turn(own text, fresh boolean)
returns table (highest float, since bigint) language sql stable as $$
    select (
        select priority from live
        where turn = own and state = 'ready' and quarantine is null
            and num_nulls(started_at) = fresh::integer
        order by priority desc limit 1
    ), (
        select due from live
        where turn = own and state = 'ready' and quarantine is null
            and num_nulls(started_at) = fresh::integer
        order by due limit 1
    )
$$;

create or replace function is_at_cap(own text, cap integer)
returns boolean language plpgsql stable as $$
begin
    if cap is null then
        return false;
    end if;
    return cap <= 0 or exists (
        select from live where turn = own and state = 'running' offset greatest(cap - 1, 0)
    );
end $$;

-- The start limit of a flow or of a turn. A null `rate` is no limit.
create or replace function start_free_at(whose text, rate jsonb, moment bigint)
returns bigint language sql stable as $$
    select case when rate is not null then
        rate_free_at('starts ' || whose, (rate -> 'most')::integer, (rate -> 'span')::bigint, moment)
    end
$$;

create or replace function log_start(whose text, rate jsonb, moment bigint)
returns void language plpgsql as $$
begin
    if rate is not null then
        perform log_rate(
            'starts ' || whose, (rate -> 'most')::integer, (rate -> 'span')::bigint, 1, moment
        );
    end if;
end $$;

-- After a deploy, every tenant is judged again, and a longer window keeps the logs for longer.
create or replace function change_terms(f flows, terms jsonb) returns flows language plpgsql as $$
declare
    own constant text := 'starts ' || f.flow;
begin
    insert into stale_turns (flow, turn)
    select flow, turn from turns where turn > f.flow || ' ' and turn < f.flow || '!';
    update rate_spends s set expires_at = s.at + longer.span
    from (
        select name, n, span from rate_spends, lateral (
            select (terms -> case name when own then 'rate' else 'tenant_rate' end -> 'span')::bigint
        ) given(span)
        where name >= own and name < own || '!' and expires_at < at + span
        for update of rate_spends skip locked
    ) longer
    where (s.name, s.n) = (longer.name, longer.n);
    f.terms := terms;
    update flows set terms = f.terms where flow = f.flow;
    return f;
end $$;

-- The limit that holds back a ready run, and for a rate, when it next has a place. Null if none
-- does. Of two, it names the one that is known to last longer.
create or replace function start_hold(
    agent_name text, own text, fresh boolean, out reason text, out until bigint, out "limit" text
) language plpgsql as $$
declare
    moment constant bigint := now_us();
    given constant jsonb := active_terms(agent_name);
begin
    select * into reason, until, "limit" from (
        select name, start_free_at(whose, given -> field, moment), given -> field ->> 'text'
        from (values
            ('agent_rate', 'rate', split_part(own, ' ', 1)), ('tenant_rate', 'tenant_rate', own)
        ) rates(name, field, whose)
        where fresh
    ) holds(name, free_at, text)
    where free_at is not null order by free_at desc limit 1;
    if not found and is_at_cap(own, (given -> 'cap')::integer) then
        reason := 'tenant_cap';
        "limit" := given ->> 'cap';
    end if;
end $$;

-- Whether a claim with a free slot might find a run of this agent that no limit holds back.
create or replace function turns_waiting(agent_name text, may_start boolean default true)
returns boolean language plpgsql as $$
declare
    f flows;
begin
    select * into f from flows where flow = flow_of(agent_name) collate "C";
    return exists (select from stale_turns where flow = f.flow)
        or exists (select from turns where flow = f.flow and resumes)
        or may_start and start_free_at(f.flow, f.terms -> 'rate', now_us()) is null
            and exists (select from turns where flow = f.flow and since is not null);
end $$;

-- The runs that an agent's next claim would begin with, for finding one that it cannot take.
create or replace function first_in_turn(agent_name text) returns setof text language plpgsql as $$
declare
    f flows;
    own text;
begin
    select * into f from flows where flow = flow_of(agent_name) collate "C" for no key update;
    if not found then
        return;
    end if;
    perform catch_up(f);
    for own in
        (
            select turn from turns where flow = f.flow and since is not null
            order by round, priority desc, place limit 250
        ) union (
            select turn from turns where flow = f.flow and resumes
            order by round, priority desc, place limit 250
        ) union (
            select turn from turns where flow = f.flow and since is not null order by since limit 25
        )
    loop
        return query select run_id from unnest(array[false, true]) fresh, lateral (
            (
                select run_id from live
                where turn = own and state = 'ready' and quarantine is null
                    and num_nulls(started_at) = fresh::integer
                order by priority desc, due, run_id limit 250
            ) union (
                select run_id from live
                where turn = own and state = 'ready' and quarantine is null
                    and num_nulls(started_at) = fresh::integer
                order by due, run_id limit 25
            )
        ) heads;
    end loop;
end $$;
