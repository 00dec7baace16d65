-- Erasing runs. Each is one statement, so an erasure can be cut off anywhere.

-- Keep the runs that are being erased from starting. The intake calls this with each batch, for
-- events that were on their way. It holds its lanes then, so it must not wait for other rows.
create or replace function hold_erased_runs() returns void language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off
set plan_cache_mode = force_generic_plan as $$
begin
    if exists (select from erased_runs where removed_at is null) then
        perform share_scheduling();
        update live set quarantine = '["it is being erased"]' where run_id = any (array(
            select run_id from live
            where run_id = any (array(select run_id from erased_runs where removed_at is null))
                and started_at is null and quarantine is null
            for no key update skip locked
        ));
    end if;
end $$;

-- Begin an erasure. It takes over the runs that an earlier one has yet to remove.
create or replace function begin_erasure(who text, waiting text, ids text[])
returns bigint language plpgsql as $$
declare
    number bigint;
begin
    lock table erasures in exclusive mode;
    insert into erasures (erased_at, erased_by, topics) values (now_us(), who, waiting)
    returning id into number;
    insert into erased_runs as r (run_id, erasure) select id, number from unnest(ids) id order by id
    on conflict (run_id) do update set erasure = number where r.removed_at is null;
    perform lock_scheduling();  -- an admit that is under way has not seen them
    perform from live where run_id = any (ids) for no key update;
    perform hold_erased_runs();
    return number;
end $$;

-- All that is stored under these runs' ids. Their unknown effects stay, without their content, and
-- so do their verdicts, until the aggregator has heard.
-- Patterns, because the JSON operators refuse a text that holds a NUL anywhere.
create or replace function clear_runs(ids text[]) returns void language plpgsql as $$
declare
    quoted constant text := '"(?:[^"\\]|\\.)*"';
begin
    delete from journal where run_id = any (ids);
    delete from signals where run_id = any (ids);
    delete from sent_signals where run_id = any (ids);
    update key_signals
    set state = 'erased', sender = null, body = null, decision = null, expires_at = now_us()
    where run_id = any (ids) and state = 'taken';
    delete from emits where run_id = any (ids);
    delete from children where parent = any (ids);
    update children set submit = null where holder = any (ids) and submit is not null;
    delete from child_origins where run_id = any (ids) or origin = any (ids);
    delete from rechecks where run_id = any (ids);
    delete from unreported_quarantines where run_id = any (ids);
    delete from waits where run_id = any (ids) and (kind <> 'effect' or decision is not null);
    update waits set call = null where call is not null and linked_run = any (ids);
    update waits set detail = '{"erased":true,"target":'
        || coalesce(substring(detail from '^\{"target":(' || quoted || ')'), '""')
        || ',"request":null,"error":"Its content was erased.","takes_result":false'
        || case when detail like '%,"question":"stands"}' then ',"question":"stands"}' else '}' end
    where run_id = any (ids) and not starts_with(detail, '{"erased":true');
    update verdicts set body = regexp_replace(
        body, '("evidence"|"milestone"):' || quoted, '\1:"erased"', 'g'
    )
    where id = any (array(
        select v.id from unnest(ids) run, lateral (
            select id from verdicts where id > run || ' ' and id < run || '!' offset 0
        ) v
    ));
end $$;

-- Remove ended runs. A retry that was asked for meanwhile joins the erasure, and so does a run that
-- was given their events or calls by a restart, or by the decision of an approval.
create or replace function remove_erased(ids text[], admissions text[], receipts bytea)
returns void language plpgsql as $$
begin
    lock table erasures in exclusive mode;  -- a command and housekeeping may both be at it
    with gone as (
        delete from ended where run_id = any (ids) returning *
    ), removed as (
        update erased_runs r set removed_at = now_us(), admission = given.admission
        from unnest(ids, admissions) given(run_id, admission) join gone using (run_id)
        where r.run_id = given.run_id
        returning r.erasure, gone.*
    ), retries as (
        insert into erased_runs (run_id, erasure)
        select heir, erasure from removed, unnest(array[retried_as, restarted_as] || array(
            select linked_run from waits w where w.run_id = removed.run_id and call is not null
        )) heir
        where heir is not null on conflict do nothing
    )
    update erasures e set (runs, cancelled, uncompensated, unknown_effects) = (
        select e.runs + count(*),
            e.cancelled + count(*) filter (where status = 'cancelled' and ended_at >= e.erased_at),
            e.uncompensated + count(*) filter (where status = 'cancelled' and error is not null),
            e.unknown_effects + sum((
                select count(*) from waits w
                where w.run_id = removed.run_id and kind = 'effect' and decision is null
            ))
        from removed where erasure = e.id
    )
    where id in (select erasure from removed);
    perform clear_runs(ids);
    insert into outbox (parcel) values (receipts);
end $$;

-- Take runs' turns out of a session, with whatever may have been made from them. A session in which
-- nobody else has a part is deleted.
create or replace function leave_session(session bigint, ids text[], before bigint, begun bigint)
returns void language plpgsql as $$
declare
    own constant bigint := coalesce(
        begun, (select max(erasure) from erased_runs where run_id = any (ids))
    );
begin
    update sessions set browser_state = null, prompt_tokens = 0, erasures = erasures + 1,
        summary = case when summarised <= before then summary end
    where life = session;
    insert into erased_readers
    select run_id, own from session_drafts d
    where life = session and not exists (select from erased_runs r where r.run_id = d.run_id)
    on conflict do nothing;
    insert into left_sessions (erasure, life, turns_before, erasures, since)
    select own, life, before, erasures, created_at from sessions
    where life = session and (summarised > before or exists (
        select from session_turns t
        where t.life = session and number > before and split_part(writer, '/', 1) <> all (ids)
            and not exists (select from erased_runs where run_id = split_part(t.writer, '/', 1))
    ));
    delete from session_drafts where life = session and run_id = any (ids);
    delete from session_turns where life = session and split_part(writer, '/', 1) = any (ids);
    delete from session_writers where life = session and run_id = any (ids);
    delete from sessions s
    where life = session and summary is null and session_is_idle(s)
        and not exists (select from session_turns where life = session)
        and not exists (select from session_drafts where life = session);
end $$;
