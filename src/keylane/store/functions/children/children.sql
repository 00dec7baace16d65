-- Child runs. An end goes up to a parent and a cancel comes down to a child, so neither may wait
-- for the other's row. Whoever ends or admits a run only appends to `child_news`. A worker's commit
-- works that off just before its claim, and like the claim it skips whatever is locked.

-- What parents have decided: `engine/child_rows.py` has the actions.
create or replace function write_children(runs text[], data text[]) returns void language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off
set plan_cache_mode = force_generic_plan as $$
declare
    w record;
    moment constant bigint := now_us();
    entering text[] := '{}';  -- their parents begin to await them, or another holder
    sending text[] := '{}';
    changed text[] := '{}';
begin
    for w in
        select run, given.* from unnest(runs, data) with ordinality each(run, body, place),
            json_to_record(body::json) given(
                action text, id text, root text, holder text, shared boolean, agent text, lane text,
                tenant text, awaited boolean, submit text, due bigint, retries text, cancel text
            )
        order by place
    loop
        case w.action
        when 'start' then
            delete from children where id = w.id and holder is null;
            insert into children (
                id, parent, root, run_id, holder, agent, lane, tenant, asked_at, awaited, submit, due
            ) values (
                w.id, w.run, w.root, w.holder, w.holder, w.agent, w.lane, w.tenant, moment,
                w.awaited, w.submit, w.due
            ) on conflict do nothing;
            if not found then
                insert into child_news (due, id, ended) select moment, id, holder from children
                where id = w.id and answer is not null and refusal is null;  -- it may not be kept
                update children set parent = w.run, awaited = w.awaited, answer = null,
                    refusal = null, cancel = case when cancel not like '%"parent":%' then cancel end
                where id = w.id;
                changed := changed || w.id;
            elsif w.due > moment then
                insert into child_news (due, id) values (w.due, w.id);
            else
                sending := sending || w.id;
            end if;
        when 'follow' then
            update children set holder = w.holder, shared = shared or w.shared, answer = null,
                submit = w.submit, retries = w.retries, due = w.due, cancel = w.cancel
            where id = w.id;
            sending := sending || w.id;
            changed := changed || w.id;
        else
            update children set awaited = w.awaited,
                cancel = case when answer is null then coalesce(cancel, w.cancel) end
            where id = w.id;
            if w.cancel is not null then
                changed := changed || w.id;
            end if;
        end case;
        if w.awaited and w.action <> 'stop' then
            entering := entering || w.id;
        end if;
    end loop;
    if entering <> '{}' then
        for w in select * from child_refusals(entering) loop
            update children set refusal = w.reason, due = null, retries = null,
                holder = case when due is null then holder else retries end,
                submit = case when due is null then submit end
            where id = w.link;
            changed := changed || w.link;
        end loop;
    end if;
    perform send_child(id) from unnest(sending) id;
    insert into child_news (due, id) select moment, id from unnest(changed) id;
    if changed <> '{}' then
        perform wake_workers();
    end if;
end $$;

-- Put its `Submit` in the outbox, unless that is done. An operator's retry goes before a parent's.
create or replace function send_child(link text) returns void language plpgsql as $$
declare
    c children;
begin
    select * into c from children where id = link and due is not null;
    if not found then
        return;
    end if;
    if c.retries is not null then
        update ended set retried_as = c.holder where run_id = c.retries and retried_as is null;
        if not found then
            update children set due = null, submit = null, retries = null,
                holder = coalesce((select retried_as from ended where run_id = c.retries), holder),
                refusal = case when not exists (select from ended where run_id = c.retries)
                    then format('the run %s is no longer kept', c.retries) end
            where id = link;
            return;
        end if;
        perform add_note(c.retries, 'retry', json_build_object(
            'by', 'its parent', 'parent', c.parent, 'retried_as', c.holder
        ));
    end if;
    update children set due = null, retries = null where id = link;
    insert into outbox (parcel) values (command_parcel(c.lane, c.submit));
end $$;

-- An `OutboxRecord` with one record for `commands`, in MessagePack.
create or replace function command_parcel(lane text, command text) returns bytea
language sql stable as $$
    select '\x92019193a8'::bytea || 'commands'::bytea
        || '\xc6'::bytea || int4send(length(key)) || key
        || '\xc6'::bytea || int4send(length(value)) || value
    from convert_to(lane, 'UTF8') key, convert_to(command, 'UTF8') value
$$;

-- For `end_runs`, once these runs' rows are gone from `live`.
create or replace function note_family_ends(ids text[]) returns void language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
begin
    insert into child_news (due, id, ended)
    select now_us(), news.* from unnest(ids) run, lateral (
        select id, run from children where holder = run and answer is null
        union all
        select id, null from children where parent = run and awaited
    ) news;
end $$;

-- For `admit`. A child that was cancelled on its way, or while it was held, never starts. One that
-- is a duplicate is answered by the first.
create or replace function admit_children(admitted json, released text[], repeated json)
returns void language plpgsql as $$
begin
    perform cancel_child(c) from (
        select run_id from json_to_recordset(admitted) given(run_id text)
        union select unnest(released)
    ) a, lateral (
        select c from children c where holder = a.run_id and cancel is not null offset 0
    ) own;
    insert into child_news (due, id)
    select now_us(), id from json_to_recordset(repeated) d(run_id text), lateral (
        select id from children where holder = d.run_id offset 0
    ) own;
end $$;

-- Ask the holder, which is locked, to cancel, unless it has other events or may yet be given some.
-- Housekeeping ends those that no worker takes up.
create or replace function cancel_child(c children) returns void language plpgsql as $$
begin
    update live set request = 'cancel'
    where run_id = c.holder and state <> 'held' and coalesce(request, '') not in ('cancel', 'force')
        and not has_other_events(c);
    if found then
        perform add_note(c.holder, 'cancel', c.cancel::json), deliver_mail(c.holder);
    end if;
end $$;

create or replace function has_other_events(c children) returns boolean language sql stable as $$
    select c.shared or exists (
        select from journal where run_id = c.holder and (
            starts_with(body, '{"type":"append"')
            or starts_with(body, '{"type":"carried"') and body like '%"redone":true%'
        )
    )
$$;

-- Work off the news that is due, a bounded amount at a time. Returns when there is more.
create or replace function settle_children() returns bigint language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
    moment constant bigint := now_us();
    news child_news;
    done record;
    woken text[] := '{}';
begin
    for news in
        select * from child_news where due <= moment order by due, n limit 1000
        for update skip locked
    loop
        done := settle_child(news, moment);
        delete from child_news where (due, n) = (news.due, news.n);
        if not done.settled then
            insert into child_news (due, id, ended) values (moment + 10000, news.id, news.ended);
        elsif done.wake <> all (woken) and done.wake is not null then
            woken := woken || done.wake;
        end if;
    end loop;
    perform deliver_mail(parent) from unnest(woken) parent;
    -- What another commit has locked, it settles.
    return (select greatest(due, moment + 10000) from child_news order by due limit 1);
end $$;

-- Not `settled` if a row that it needs is locked. The parent to `wake` is locked.
create or replace function settle_child(
    news child_news, moment bigint, out settled boolean, out wake text
) language plpgsql as $$
declare
    c children;
    was children;
    over boolean;
begin
    select * into c from children where id = news.id for no key update skip locked;
    if not found then
        settled := not exists (select from children where id = news.id);
        return;
    end if;
    settled := true;
    if c.due is not null then
        perform send_child(c.id) where c.due <= moment;
        return;
    end if;
    was := c;
    over := c.answer is not null or c.refusal is not null or c.holder = news.ended is true;
    if c.awaited and not exists (select from live where run_id = c.parent) then
        c.awaited := false;
        c.cancel := coalesce(c.cancel, format('{"by":"its parent","parent":"%s"}', c.parent));
    end if;
    if not over then
        c.holder := coalesce((select original from duplicates where run_id = c.holder), c.holder);
        -- With this lock, the holder's end comes later, and so finds this row as it is now.
        perform from live where run_id = c.holder for no key update skip locked;
        if found then
            perform cancel_child(c) where c.cancel is not null;
        elsif exists (select from live where run_id = c.holder) then
            settled := false;
        else
            over := exists (select from ended where run_id = c.holder)
                or exists (select from erased_runs where run_id = c.holder and removed_at is not null)
                -- A run that it was to follow, and that is too old to be on its way.
                or c.submit is null and c.holder < lpad(to_hex(moment - 3600000000), 14, '0');
        end if;
    end if;
    if not over and c.awaited and c.id ~ '^(model|call):' and has_open_approval(c.holder) then
        perform from live where run_id = c.parent for no key update skip locked;
        settled := settled and found;
        wake := case when found then c.parent end;
    end if;
    if over and c.answer is null then
        if c.awaited then
            perform from live where run_id = c.parent for no key update skip locked;
            if not found then
                settled := false;
                return;
            end if;
            wake := c.parent;
        end if;
        c.answer := nextval('child_answers');
    end if;
    if over then
        c.cancel := null;
        c.submit := null;
    end if;
    if (c.awaited, c.cancel, c.holder, c.answer)
        is distinct from (was.awaited, was.cancel, was.holder, was.answer)
    then
        update children set (awaited, cancel, holder, answer, submit)
            = (c.awaited, c.cancel, c.holder, c.answer, c.submit)
        where id = c.id;
    end if;
end $$;
