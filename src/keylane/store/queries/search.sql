-- name: runs_with_id
-- By the end of a run's id, or by the digest of its event's id. Each branch has its own index.
select run_id from ended where right(run_id, 10) = right(%(end)s, 10) and run_id like '%%' || %(end)s
union
select run_id from live where run_id like '%%' || %(end)s
union (
    select run_id from journal
    where starts_with(body, '{"type":"admit"') and event_id_of(body) = %(digest)s
    limit %(limit)s
);

-- name: sessions_with_key
select session_id, agent, scope from sessions where key = any (%(keys)s) or session_id = %(id)s;

-- name: admissions_with_text
-- A superset: `plain` is a part of the text that JSON has no reason to escape, but may. Two
-- letters have such a part as their other case. A run that collects has events in later rows too.
select run_id, collects from unnest(%(ids)s::text[]) run_id, lateral (
    select n, body, strpos(body, '"collects":true') > 0 as collects
    from journal j where j.run_id = run_id.run_id order by n limit 1
) admission
where exists (
    select from (
        select admission.body
        union all
        select j.body from journal j where collects and j.run_id = run_id.run_id and j.n > admission.n
    ) own
    where strpos(lower(body collate "C"), %(plain)s) > 0 or body ~ '\\u(00[3-7]|00[dD][fF]|0130)|[ßİ]'
    offset 0
);

-- name: read_admission
select body from journal where run_id = %(run_id)s order by n limit 1;
