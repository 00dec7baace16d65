-- name: delete_session_if_expired
delete from sessions s
where session_id = %(session_id)s and expires_at <= %(now)s and session_is_idle(s);

-- name: open_session
insert into sessions as s
    (session_id, agent, scope, key, opened_by, created_at, active_at, expires_at)
values
    (%(session_id)s, %(agent)s, %(scope)s, %(key)s, %(run_id)s, %(now)s, %(now)s, %(expires_at)s)
on conflict (session_id) do update
set agent = excluded.agent, opened_by = excluded.opened_by, active_at = excluded.active_at,
    expires_at = excluded.expires_at, key = coalesce(s.key, excluded.key)
returning life, runs, summarised, prompt_tokens, (answered -> %(author)s::text ->> 0)::bigint,
    erasures, array(
        select body from session_drafts d
        where d.life = s.life
            and (d.run_id = %(run_id)s or not exists (select from live l where l.run_id = d.run_id))
        order by opened_at
    );

-- name: keep_draft
insert into session_drafts (life, run_id, slot, body, opened_at)
select life, %(run_id)s, %(slot)s, %(draft)s, %(now)s from sessions where life = %(life)s
for key share
on conflict (life, run_id, slot) do update set body = excluded.body;

-- name: close_draft
-- The session is locked first, as every other statement does.
with locked as (
    select life from sessions where life = %(life)s for no key update
), taken as (
    delete from session_drafts
    where life = (select life from locked) and run_id = %(run_id)s and slot = %(slot)s
        and body = %(draft)s
    returning life
), counted as (
    update sessions set runs = runs + 1
    where life = (select life from taken) and %(body)s::text is not null
    returning life, runs
), replaced as (
    delete from session_turns
    where life = (select life from counted) and number = any (%(replaced)s::bigint[])
)
insert into session_turns (life, number, writer, body)
select life, runs, %(run_id)s, %(body)s from counted;

-- name: read_ended_drafts
select body from session_drafts d
where life = %(life)s and not exists (select from live l where l.run_id = d.run_id)
order by opened_at;

-- name: sessions_with_drafts_of
select distinct life from session_drafts where run_id = any (%(ids)s);

-- name: read_history
-- One statement, so that the summary and the turns agree. A `session_id` adds its erased doubts.
select summarised, summary from sessions where life = %(life)s and summary is not null
union all
select number, body from session_turns where life = %(life)s and number <= %(runs)s
union all
select 0, body from erased_doubts where session_id = %(session_id)s
order by 1;

-- name: session_is_intact
select true from sessions where life = %(life)s and erasures = %(erasures)s;

-- name: read_browser_state
select browser_state from sessions where life = %(life)s;

-- name: keep_browser_state
update sessions set browser_state = %(state)s
where life = %(life)s and erasures = %(erasures)s
    and coalesce((answered -> %(author)s::text ->> 0)::bigint, 0) <= %(runs)s;

-- name: save_turn
-- Changes nothing if a run of the same agent has saved since this one opened the session. A summary
-- is dropped if it would stand for a turn that its run has not seen, or for less than the stored one,
-- or if turns have been erased since.
with found as (
    select life, %(summary)s::text is not null and %(summarised)s > summarised
        and erasures = %(erasures)s and (%(summarised)s <= %(runs)s or runs = %(runs)s) as summarises
    from sessions
    where life = %(life)s and writer is distinct from %(writer)s
        and coalesce((answered -> %(author)s::text ->> 0)::bigint, 0) <= %(runs)s
    for no key update
), saved as (
    update sessions s
    set runs = runs + 1, writer = %(writer)s, prompt_tokens = %(prompt_tokens)s,
        answered = answered
            || jsonb_build_object(%(author)s::text, jsonb_build_array(runs + 1, %(writer)s::text)),
        summary = case when summarises then %(summary)s else summary end,
        summarised = case when summarises then %(summarised)s else summarised end,
        active_at = %(now)s, expires_at = %(expires_at)s
    from found where s.life = found.life
    returning s.life, runs, summarised
), added as (
    insert into session_turns (life, number, writer, body)
    select life, runs, %(writer)s, %(body)s from saved
    where %(body)s::text is not null and runs > summarised
), replaced as (
    delete from session_turns
    where life = (select life from saved)
        and (number <= (select summarised from saved) or number = any (%(replaced)s::bigint[]))
), finished as (
    delete from session_drafts
    where life = (select life from saved) and run_id = %(run_id)s and slot = %(slot)s
)
select runs from saved;

-- name: turn_was_saved
-- No row means that the session is gone.
select %(writer)s in (writer, answered -> %(author)s::text ->> 1) or exists (
    select from session_turns t
    where t.life = s.life and number > %(runs)s and t.writer = %(writer)s
)
from sessions s where life = %(life)s;

-- name: list_sessions
select life, session_id, agent as agent_name, scope, key, runs + ended.drafts as runs,
    summarised as summarised_runs, created_at, active_at, expires_at,
    browser_state is not null as has_browser_state
from sessions s, lateral (
    select count(*) as drafts from session_drafts d
    where d.life = s.life and not exists (select from live l where l.run_id = d.run_id)
) ended
where (runs + ended.drafts > 0 or browser_state is not null)
    and (expires_at is null or expires_at > %(now)s or not session_is_idle(s))
    and (
        %(agent)s::text is null or agent = any ((select names_of(%(agent)s))::text[])
        or answered ?| (select names_of(%(agent)s))::text[]
    )
    and (%(session_id)s::text is null or session_id = %(session_id)s)
    and (%(after)s::text is null or session_id > %(after)s)
order by session_id limit %(limit)s;

-- name: count_sessions
-- Those that `list_sessions` gives.
select count(*) from (
    select from sessions s
    where (runs > 0 or browser_state is not null or exists (
            select from session_drafts d
            where d.life = s.life and not exists (select from live l where l.run_id = d.run_id)
        ))
        and (expires_at is null or expires_at > %(now)s or not session_is_idle(s))
        and (
            %(agent)s::text is null or agent = any ((select names_of(%(agent)s))::text[])
            or answered ?| (select names_of(%(agent)s))::text[]
        )
    limit %(limit)s
) counted;

-- name: read_turn_times
-- With the journals of the runs in `detailed`, unless they are large.
select run_id, created_at, ended_at, case when run_id = any (%(detailed)s)
    and (select sum(octet_length(body)) from journal j where j.run_id = r.run_id) < 200000
    then array(select body from journal j where j.run_id = r.run_id order by n) end as bodies
from runs r where run_id = any (%(ids)s);

-- name: delete_session
delete from sessions where session_id = %(session_id)s returning agent;

-- name: delete_expired_sessions
-- Also those that no run has written to: they hold nothing, and may have no time to live.
delete from sessions where life in (
    select life from sessions s
    where session_is_idle(s) and (
        expires_at <= %(now)s or (
            runs = 0 and browser_state is null and active_at < %(before)s
            and not exists (select from session_drafts d where d.life = s.life)
        )
    )
    limit %(limit)s for update skip locked
);
