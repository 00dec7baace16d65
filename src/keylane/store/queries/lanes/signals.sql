-- name: keep_key_signals
select keep_key_signals(%(arrived)s::json, %(decisions)s::text[]);

-- name: due_key_signals
-- Up to 8 MB of them. One that an open run was given waits for that run's end.
select id, token, in_doubt, body, decision from (
    select *, sum(octet_length(decision)) over (order by expires_at, n rows unbounded preceding)
        - octet_length(decision) as before
    from (
        select * from key_signals s
        where state = 'kept' and expires_at <= (select now_us())
            and not exists (select from live where run_id = s.run_id offset 0)
        order by expires_at, n limit 1000
    ) due
) sized
where before < 8000000 order by n;

-- name: expire_key_signals
select expire_key_signals(%(ids)s::text[], %(tokens)s::text[], %(parcels)b::bytea[]);

-- name: delete_key_signals
-- One that was taken stays for as long as its run may be retried.
delete from key_signals where id = any (array(
    select id from key_signals s
    where id < %(created_before)s and state <> 'kept' and case
        when state = 'taken' then not exists (select from runs where run_id = s.run_id)
        else expires_at < %(before)s
    end
    limit %(limit)s
));

-- name: delete_sent_signals
delete from sent_signals where run_id = any (array(
    select run_id from sent_signals s
    where run_id < %(created_before)s and not exists (select from runs where run_id = s.run_id)
    limit %(limit)s
));

-- name: shown_key_signals
select id, agent, lane, name, state, at, expires_at, sender, body,
    case when state = 'taken' or exists (select from live where run_id = s.run_id offset 0)
        then run_id end as run_id
from key_signals s;

-- name: list_kept_signals
select * from ({shown_key_signals}) shown
where state = 'kept' and id > coalesce(%(after)s::text, '')
    and (%(agent)s::text is null or agent = any ((select names_of(%(agent)s))::text[]))
    and (%(lanes)s::text[] is null or lane = any (%(lanes)s))
order by id limit %(limit)s;

-- name: count_kept_signals
select count(*) from (
    select from key_signals
    where state = 'kept'
        and (%(agent)s::text is null or agent = any ((select names_of(%(agent)s))::text[]))
        and (%(lanes)s::text[] is null or lane = any (%(lanes)s))
    limit %(most)s
) counted;

-- name: kept_signals_by_agent
select agent, count(*) from key_signals where state = 'kept' group by agent;

-- name: find_key_signals
-- The id of a duplicate stands for the first.
select asked, shown.* from unnest(%(ids)s::text[]) asked
left join duplicates d on d.run_id = asked
join ({shown_key_signals}) shown on shown.id = coalesce(d.original, asked);

-- name: key_signals_of_agent
select id, lane, source, case when %(values)s then decision end as decision from key_signals
where agent = any (%(names)s) and state <> 'erased' and (%(values)s or lane = any (%(lanes)s));

-- name: lanes_of_runs
select distinct lane from runs where run_id = any (%(ids)s);

-- name: erase_key_signals
select erase_key_signals(%(ids)s::text[], %(sources)s::text[]);

-- name: erased_signal_sources
select source from key_signals where state = 'erased' and source is not null;

-- name: known_key_signals
select id, lane, name, source, event_id, seen_until, state from key_signals;

-- name: doubt_key_signals
update key_signals s set in_doubt = true, expires_at = least(expires_at, now_us())
from unnest(%(lanes)s::text[], %(times)s::bigint[]) forgotten(lane, ended_at)
where s.lane = forgotten.lane and s.state = 'kept' and s.at <= ended_at;

-- name: note_expired_signals
update key_signals set state = 'expired', run_id = null, token = null
where id = any (%(ids)s) and state = 'kept';

-- name: read_expired_signals
select id, in_doubt, body, decision from key_signals
where id = any (%(ids)s) and state = 'expired' order by n;

-- name: read_sent_signal
select awaited from sent_signals where run_id = %(run_id)s and digest = %(once)s;

-- name: signal_once
select signal_once(%(run_id)s, %(once)s, %(token)s, %(name)s, %(decision)s, %(detail)s::json);
