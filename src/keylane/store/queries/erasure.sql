-- name: is_erased
select true from erased_runs where run_id = %(run_id)s and removed_at is not null;

-- name: latest_definitions
-- Under each name, as the active deployment has it, or else the one that ran last.
select agent, definition from (
    select distinct on (agent) agent, definition, id = (select active_deployment()) as active,
        greatest(introduced_at, left_at) as used_at
    from deployed_agents join deployments on id = deployment
    order by agent, active desc, used_at desc
) latest
order by active, used_at;

-- name: stored_agents
-- The names that runs and sessions bear. It skips through the index of `ended`.
with recursive names as (
    select min(agent) as agent from ended
    union all
    select (select min(agent) from ended where agent > names.agent) from names where agent is not null
)
select agent from names where agent is not null
union select agent from live union select agent from sessions union select agent from states;

-- name: session_scopes
select distinct scope from sessions where scope is not null;

-- name: runs_of_lanes
select run_id from runs where lane = any (%(lanes)s);

-- name: next_runs_of_agent
select run_id from runs where agent = %(agent)s and run_id > %(after)s
order by run_id limit %(limit)s;

-- name: admissions_like
-- Only those that may hold the text: as it is, with escapes, or as a number with an exponent.
select body from unnest(%(ids)s::text[]) id,
    lateral (select body from journal where run_id = id order by n limit 1) admission
where strpos(body, %(text)s) > 0 or strpos(body, '\') > 0
    or (%(number)s and body ~ '\d[eE][-+]?\d+\s*[],}]');

-- name: collectors_like
-- The runs that collect, and whose later rows may hold the text in the same ways.
select id from unnest(%(ids)s::text[]) id,
    lateral (select n, body from journal where run_id = id order by n limit 1) admission
where strpos(admission.body, '"collects":true') > 0 and exists (
    select from journal j where j.run_id = id and j.n > admission.n and (
        strpos(j.body, %(text)s) > 0 or strpos(j.body, '\') > 0
        or (%(number)s and j.body ~ '\d[eE][-+]?\d+\s*[],}]')
    )
    offset 0
);

-- name: waiting_collectors
select run_id from live l
where run_id = any (%(ids)s) and started_at is null and exists (
    select from journal j where j.run_id = l.run_id and starts_with(body, '{"type":"append"')
    offset 0
);

-- name: lock_waiting_run
select true from live where run_id = %(run_id)s and started_at is null for update;

-- name: delete_appended
delete from journal where run_id = %(run_id)s and n = any (%(numbers)s::bigint[]);

-- name: runs_not_open
select id from unnest(%(ids)s::text[]) id where not exists (select from live where run_id = id);

-- name: collectors_cancelled_by_erasure
-- One that made way for another run has given that its events.
select run_id from ended e join erased_runs r using (run_id) join erasures on erasures.id = r.erasure
where run_id = any (%(ids)s) and started_at is null and ended_at >= erased_at
    and restarted_as is null and exists (
        select from journal j where j.run_id = e.run_id and starts_with(body, '{"type":"append"')
        offset 0
    );

-- name: kept_from_starting_by_erasure
select run_id, erased_by from erased_runs r join erasures on erasures.id = r.erasure
where run_id = any (%(ids)s) and (
    exists (select from live l where l.run_id = r.run_id and started_at is null) or exists (
        select from ended e
        where e.run_id = r.run_id and started_at is null and ended_at >= erased_at
            and restarted_as is null
    )
);

-- name: run_restarted_by
-- `offset 0` keeps the search to the journals of its lane's cancelled runs.
select e.run_id from ended e
where lane = (
    select lane from live where run_id = %(run_id)s
    union all select lane from ended where run_id = %(run_id)s limit 1
) and status = 'cancelled' and exists (
    select from journal j
    where j.run_id = e.run_id and strpos(body, '"restarted_by":"' || %(run_id)s || '"') > 0
    offset 0
);

-- name: any_erased
select true from erased_runs where run_id = any (%(ids)s) limit 1;

-- name: replace_successor
with sent as (insert into outbox (parcel) values (%(record)b)),
    linked as (update ended set restarted_as = %(heir)s where run_id = %(run_id)s)
update journal set body = replace(body, %(successor)s, %(heir)s)
where run_id = %(run_id)s and strpos(body, '"restarted_by":"' || %(successor)s || '"') > 0;

-- name: take_appended
-- Removes those of `only`, or all, and returns the ones that are not being erased.
with taken as (
    delete from journal j using (
        select n, substring(left(body, 200) from '"event":\{"run_id":"([^"]+)"') as event
        from journal where run_id = %(run_id)s and starts_with(body, '{"type":"append"')
    ) appended
    where j.run_id = %(run_id)s and j.n = appended.n
        and coalesce(event = any (%(only)s::text[]), true)
    returning j.n, body, event
)
select body from taken where not exists (select from erased_runs where run_id = event) order by n;

-- name: pass_events_on
with sent as (insert into outbox (parcel) values (%(record)b))
update journal set body = replace(body, %(run_id)s, %(heir)s)
where run_id = any (%(ids)s) and starts_with(body, '{"type":"dismiss"');

-- name: collected_dismissals
select body from unnest(%(ids)s::text[]) id,
    lateral (select body from journal where run_id = id offset 0) own
where starts_with(body, '{"type":"dismiss"') and strpos(body, '"collected_into":') > 0;

-- name: erase_collector
-- It joins the erasure of an event that it still has.
insert into erased_runs (run_id, erasure)
select %(run_id)s, erasure from erased_runs
where run_id = %(event)s and exists (select from runs where run_id = %(run_id)s) and exists (
    select from journal
    where run_id = %(run_id)s and starts_with(body, '{"type":"append"') and strpos(body, %(event)s) > 0
)
on conflict do nothing;

-- name: runs_mentioning_sessions
-- One of these, or else any. `offset 0` keeps the search to these runs' journals.
select distinct id from unnest(%(ids)s::text[]) id,
    lateral (select body from journal where run_id = id offset 0) own
where strpos(body, '"session_id":"') > 0 and (%(sessions)s::text[] is null or exists (
    select from regexp_matches(body, '"session_id":"([0-9a-f]+)"', 'g') found
    where found[1] = any (%(sessions)s)
));

-- name: measure_runs
select count(*) as runs, count(*) filter (where ended_at is null) as open_runs, (
    select count(distinct found) from unnest(%(ids)s::text[]) id,
        lateral (select body from journal where run_id = id offset 0) own,
        regexp_matches(body, '"[$]artifact":1,"run_id":"([^"]+","sha256":"[0-9a-f]{64})', 'g') found
    where strpos(body, '"$artifact"') > 0
) as artifacts, (
    select count(*) from waits where run_id = any (%(ids)s) and kind = 'effect' and decision is null
) as unknown_effects
from runs where run_id = any (%(ids)s);

-- name: awaited_runs
-- Those that are neither stored, nor known to be duplicates, nor erased already.
select id from unnest(%(ids)s::text[]) id
where not exists (select from runs where run_id = id)
    and not exists (select from duplicates where run_id = id)
    and not exists (select from erased_runs where run_id = id);

-- name: retries_of
select retried_as from ended where run_id = any (%(ids)s) and retried_as is not null
union all
select linked_run from waits
where run_id = any (%(ids)s) and call is not null and linked_run is not null;

-- name: stored_runs
select run_id from runs where run_id = any (%(ids)s);

-- name: sessions_by_id
select life, session_id, agent, array(select jsonb_object_keys(answered)) as authors
from sessions where session_id = any (%(ids)s);

-- name: session_marks
-- What a run leaves of a session before its journal says so. The first column is the session.
select life, run_id, 0 from session_drafts where run_id = any (%(ids)s)
union
select life, opened_by, runs from sessions where opened_by = any (%(ids)s);

-- name: kept_sessions
select life from sessions where life = any (%(lives)s);

-- name: ever_a_session
select true where pg_sequence_last_value(pg_get_serial_sequence('sessions', 'life')::regclass) > 0;

-- name: any_session
select true from sessions limit 1;

-- name: earlier_writers
-- A run that collected events may have several subjects, with spaces between.
select life, run_id, turns_before from session_writers
where agent = any (%(agents)s)
    and (lane = any (%(lanes)s) or string_to_array(subject, ' ') && %(subjects)s::text[]);

-- name: note_writer
insert into session_writers
select life, %(run_id)s, %(before)s, %(agent)s, %(lane)s, %(subject)s from sessions
where life = %(life)s for key share
on conflict do nothing;

-- name: others_in_sessions
select life from sessions s
join unnest(%(lives)s::bigint[], %(befores)s::bigint[]) own (life, before) using (life)
where (
    summary is not null and summarised <= before
    or exists (
        select from session_turns t
        where t.life = s.life and split_part(writer, '/', 1) <> all (%(ids)s)
    )
    or exists (select from session_drafts d where d.life = s.life and run_id <> all (%(ids)s))
);

-- name: read_session_owner
select agent, key, opened_by from sessions where session_id = %(session_id)s;

-- name: begin_erasure
select begin_erasure(%(by)s, %(topics)s, %(ids)s::text[]) as id;

-- name: count_erased
update erasures
set sessions = %(sessions)s, shared_sessions = %(shared)s, dead_letters = %(dead_letters)s
where id = %(id)s;

-- name: lock_session
select session_id from sessions where life = %(life)s for update;

-- name: erase_session
delete from sessions where life = %(life)s;

-- name: leave_session
select leave_session(%(life)s, %(ids)s::text[], %(before)s, %(erasure)s);

-- name: runs_with_drafts
select distinct run_id from session_drafts where life = any (%(lives)s);

-- name: runs_in_doubt
select distinct run_id from waits
where run_id = any (%(ids)s) and kind = 'effect' and decision is null;

-- name: keep_doubt
insert into erased_doubts
select %(session_id)s, token, %(body)s from waits where token = %(token)s and decision is null
on conflict do nothing;

-- name: forget_settled_doubts
delete from erased_doubts d
where not exists (select from waits w where w.token = d.token and decision is null);

-- name: note_lost_sessions
insert into left_sessions (erasure, life, turns_before, since)
select %(erasure)s, life, min(before), 0
from unnest(%(lives)s::bigint[], %(befores)s::bigint[]) own (life, before) group by life;

-- name: read_left_sessions
select * from left_sessions;

-- name: forget_left_sessions
delete from left_sessions where id = any (%(ids)s);

-- name: summarising_runs
select run_id from runs r
where run_id = any (%(ids)s) and (ended_at is null or ended_at >= %(since)s)
    and not exists (select from erased_runs e where e.run_id = r.run_id)
    and exists (
        select from journal j where j.run_id = r.run_id and strpos(body, '"kind":"summary"') > 0
        offset 0
    );

-- name: note_reader
insert into erased_readers values (%(run_id)s, %(erasure)s) on conflict do nothing;

-- name: ended_readers
select run_id from erased_readers r
where not exists (select from live l where l.run_id = r.run_id) limit %(limit)s;

-- name: read_numbered_journal
select n, body from journal where run_id = %(run_id)s order by n;

-- name: replace_summaries
with done as (
    delete from erased_readers where run_id = %(run_id)s returning erasure
), replaced as (
    update journal j set body = new.body
    from done, unnest(%(numbers)s::bigint[], %(bodies)s::text[]) new (n, body)
    where j.run_id = %(run_id)s and j.n = new.n
    returning erasure
)
update erasures set summaries = summaries + 1 where id in (select erasure from replaced);

-- name: read_letter_marks
select l.mark from unnest(%(parts)s::integer[], %(places)s::bigint[], %(ats)s::bigint[])
    with ordinality asked (part, place, at, number)
left join letters l using (part, place, at) order by number;

-- name: erased_among
select run_id from erased_runs where run_id = any (%(ids)s)
union all select id from key_signals where id = any (%(ids)s) and state = 'erased';

-- name: expect_no_runs
-- Their events were set aside.
update erased_runs r set removed_at = now_us()
where run_id = any (%(ids)s) and removed_at is null
    and not exists (select from runs where run_id = r.run_id);

-- name: erased_runs_to_cancel
select run_id, erased_by, quarantine is not null as force
from erased_runs r join live using (run_id) join erasures e on e.id = r.erasure
where removed_at is null and run_id > %(after)s
    and (quarantine is not null or request is null or request not in ('cancel', 'force'))
order by run_id limit %(limit)s;

-- name: erased_runs_to_remove
-- Newest first, since a retry that is still open may need the artifacts of the runs before it.
select run_id, agent, status from erased_runs r join ended e using (run_id)
where removed_at is null and not exists (
    select from erased_runs retry join runs using (run_id) where run_id = e.retried_as
) and not exists (  -- what its handlers have just emitted goes out first, if the topic takes it
    select from emits m left join emit_topics using (topic)
    where m.run_id = e.run_id and refusal is null and m.at > now_us() - 10000000
)
order by run_id desc limit %(limit)s;

-- name: remove_erased
select remove_erased(%(ids)s::text[], %(admissions)s::text[], %(receipts)b);

-- name: erased_runs_written_again
-- By a late result, a check that was under way, or whoever settled an unknown effect.
select run_id from erased_runs r
where removed_at is not null and (
    exists (select from journal j where j.run_id = r.run_id) or exists (
        select from waits w where w.run_id = r.run_id
            and (decision is not null or not starts_with(detail, '{"erased":true'))
    )
);

-- name: clear_runs
select clear_runs(%(ids)s::text[]);

-- name: forget_erased_runs
delete from erased_runs r using erasures e
where e.id = r.erasure and coalesce(removed_at, erased_at) < %(before)s
    and not exists (select from runs where run_id = r.run_id)
    and not exists (select from waits w where w.run_id = r.run_id);

-- name: list_erasures
select *, id as erasure_id, (
    select count(*) from erased_runs r join runs using (run_id)
    where removed_at is null and erasure = e.id
) as runs_left, (
    select count(*) from erased_readers r where erasure = e.id and exists (
        select from journal j where j.run_id = r.run_id and strpos(body, '"summary":"') > 0
    )
) as summaries_left
from erasures e where %(before)s::bigint is null or id < %(before)s order by id desc limit %(limit)s;

-- name: count_erasing
select count(*) from erased_runs join runs using (run_id) where removed_at is null;

-- name: read_erased_ends
-- Of these runs, or of those that they are duplicates of.
select id, r.run_id, admission, removed_at from unnest(%(ids)s::text[]) id
left join duplicates d on d.run_id = id
join erased_runs r on r.run_id = coalesce(d.original, id) where admission is not null;

-- name: count_erasures
select count(*) from (select from erasures limit %(most)s) counted;

-- name: erasure_progress
-- `sent_up_to` is the outbox's last record when the erasure's runs had been removed.
select (
    select count(*) from erased_runs r
    where removed_at is null and erasure = %(id)s
        and not exists (select from runs where run_id = r.run_id)
        and not exists (select from duplicates where run_id = r.run_id)
        and not exists (select from filtered_replays where run_id = r.run_id)
) as arriving,
(select count(*) from erased_readers where erasure = %(id)s) as readers,
exists (select from outbox where id <= %(sent_up_to)s) as unsent,
exists (
    select from erased_runs r, lateral (
        select from verdicts where id > r.run_id || ' ' and id < r.run_id || '!'
            and verdict <> 'uncertain_effect' limit 1
    ) judged
    where erasure = %(id)s
) as judged,
exists (select from workers where expires_at >= now_us()) as attended;

-- name: last_parcel
select coalesce(max(id), 0) from outbox;
