-- name: last_erasure
select max(erased_at) from erasures;

-- name: erased_admissions
-- A run that has yet to be removed still has its own.
select coalesce(admission, (select body from journal j where j.run_id = r.run_id order by n limit 1))
from erased_runs r;

-- name: erased_letter_places
select part, place from letters where state = 'erased' and present;

-- name: admissions_at
-- Of these runs, those whose event was read at one of these places, on any topic.
select body from unnest(%(ids)s::text[]) id,
    lateral (select body from journal where run_id = id order by n limit 1) admission
where substring(body from '"partition":(\d+,"offset":\d+)') in (select unnest(%(places)s::text[]));
