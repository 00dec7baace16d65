-- name: latest_artifact_mark
select number, mark, host, place from artifact_marks order by number desc limit 1;

-- name: add_artifact_mark
-- No row means that another process has just added that number.
insert into artifact_marks values (%(number)s, %(mark)s, %(host)s, %(place)s, now_us())
on conflict do nothing
returning number;

-- name: delete_artifact_marks
delete from artifact_marks where number <= %(number)s returning mark;

-- name: has_had_workers
select exists (select from deployments);

-- name: sample_open_artifacts
-- Asked only while there is no mark, of journals that an earlier release wrote.
select run_id, sha256
from (
    select run_id from live where started_at is not null order by run_id desc limit 10000
) started
join journal using (run_id),
    substring(body from '"[$]artifact":1,"run_id":"' || run_id || '","sha256":"([0-9a-f]{64})"') sha256
where body like '%"$artifact"%' and sha256 is not null
limit 20;
