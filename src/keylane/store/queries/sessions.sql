-- name: delete_session_if_expired
delete from sessions s
where session_id = %(session_id)s and expires_at <= %(now)s and session_is_idle(s);

-- name: open_session
insert into sessions (session_id, agent, key, opened_by, created_at, active_at, expires_at)
values (%(session_id)s, %(agent)s, %(key)s, %(run_id)s, %(now)s, %(now)s, %(expires_at)s)
on conflict (session_id) do update
set agent = excluded.agent, opened_by = excluded.opened_by, active_at = excluded.active_at,
    expires_at = excluded.expires_at
returning life, runs, summarised, prompt_tokens;

-- name: read_history
-- One statement, so that the summary and the turns agree.
select summarised, summary from sessions where life = %(life)s and summary is not null
union all
select number, body from session_turns where life = %(life)s and number <= %(runs)s
order by 1;

-- name: read_browser_state
select browser_state from sessions where life = %(life)s;

-- name: keep_browser_state
update sessions set browser_state = %(state)s where life = %(life)s and runs = %(runs)s;

-- name: save_turn
-- Changes nothing unless the session is as the run found it.
with saved as (
    update sessions
    set runs = runs + 1, writer = %(writer)s, prompt_tokens = %(prompt_tokens)s,
        summary = coalesce(%(summary)s, summary),
        summarised = greatest(summarised, %(summarised)s),
        active_at = %(now)s, expires_at = %(expires_at)s
    where life = %(life)s and runs = %(runs)s
    returning life, runs
), added as (
    insert into session_turns (life, number, writer, body)
    select life, runs, %(writer)s, %(body)s from saved
    where %(body)s::text is not null and runs > %(summarised)s
), replaced as (
    delete from session_turns
    where life = (select life from saved) and number <= %(summarised)s
        and %(summary)s::text is not null
)
select runs from saved;

-- name: turn_was_saved
-- No row means that the session is gone.
select writer = %(writer)s or exists (
    select from session_turns t
    where t.life = s.life and number = %(runs)s + 1 and t.writer = %(writer)s
)
from sessions s where life = %(life)s;

-- name: list_sessions
select life, session_id, agent as agent_name, key, runs, summarised as summarised_runs,
    created_at, active_at, expires_at, browser_state is not null as has_browser_state
from sessions s
where (runs > 0 or browser_state is not null)
    and (expires_at is null or expires_at > %(now)s or not session_is_idle(s))
    and (%(agent)s::text is null or agent = any ((select names_of(%(agent)s))::text[]))
    and (%(session_id)s::text is null or session_id = %(session_id)s)
    and (%(after)s::text is null or session_id > %(after)s)
order by session_id limit %(limit)s;

-- name: delete_session
delete from sessions where session_id = %(session_id)s returning agent;

-- name: delete_expired_sessions
-- Also those that no run has saved to: they hold nothing, and may have no time to live.
delete from sessions where life in (
    select life from sessions s
    where session_is_idle(s) and (
        expires_at <= %(now)s or (runs = 0 and browser_state is null and active_at < %(before)s)
    )
    limit %(limit)s for update skip locked
);
