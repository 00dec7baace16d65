-- name: last_erasure
select max(erased_at) from erasures;

-- name: erased_admissions
-- A run that has yet to be removed still has its own.
select coalesce(admission, (select body from journal j where j.run_id = r.run_id order by n limit 1))
from erased_runs r;

-- name: erased_letter_places
select part, place from letters where state = 'erased' and present;
