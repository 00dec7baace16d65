-- name: locate_verdicts
select locate_verdicts();

-- name: copy_verdicts
select copy_verdicts(%s, %s, %s, %s, %s, %s, %s, %s, %s::json);

-- name: count_verdicts
select verdict, acknowledged, runs from verdict_counts;

-- name: list_verdicts
-- The newest of each wanted kind, from its own stretch of the index.
select v.*, case when claimed_at > now_us() - 60000000 then claimed_by end as pending_by
from verdict_counts c, lateral (
    select id, at, body, claimed_at, claimed_by from verdicts
    where verdict = c.verdict and acknowledged = c.acknowledged
        and at <= %(until)s
        and at <= %(at)s and (at < %(at)s or id < %(id)s)
    order by at desc, id desc limit %(limit)s
) v
where c.runs > 0 and (%(verdicts)s::text[] is null or c.verdict = any (%(verdicts)s))
    and (%(acknowledged)s::boolean is null or c.acknowledged = %(acknowledged)s)
order by at desc, id desc limit %(limit)s;

-- name: list_verdicts_of_run
select id, at, body from verdicts
where id > %(run)s || ' ' and id < %(run)s || '!'
    and (%(verdicts)s::text[] is null or verdict = any (%(verdicts)s))
    and (%(acknowledged)s::boolean is null or acknowledged = %(acknowledged)s)
    and (at, id) < (%(at)s, %(id)s)
order by at desc, id desc limit %(limit)s;

-- name: count_unclaimed
select count(*) as runs from verdicts
where verdict = any (%(verdicts)s) and not acknowledged and at <= %(until)s
    and coalesce(claimed_at, 0) <= (select now_us()) - 60000000;

-- name: read_verdicts
select body from verdicts where id = any (%(ids)s);

-- name: read_acknowledgement
-- The `claimed` columns hold one that is on its way to the aggregator.
select body, case when claimed_at > now_us() - 60000000 then claimed_by end as pending_by
from verdicts where id = %(id)s;

-- name: read_unacknowledged
select r.run_id, r.agent, r.status, r.ended_at, e.resolved_by, e.acknowledged, v.body,
    case when claimed_at > now_us() - 60000000 then claimed_by end as pending_by
from runs r left join ended e using (run_id) left join verdicts v on v.id = r.run_id || ' ' || r.agent
where r.run_id = any (%(ids)s);

-- name: acknowledge_verdicts
select id from acknowledge_verdicts(%(ids)s, %(bodies)s::text[], %(records)b, %(by)s) id;

-- name: read_activity
select minute, ended, first_backlog, peak_backlog from activity where minute >= %(first)s;

-- name: read_backlog
select backlog();

-- name: read_run_states
select r.run_id, r.agent as agent_name, r.status, r.key, l.quarantine,
    standing_link(e.retried_as) as retried_as, e.resolved_by,
    coalesce(l.recovered, false) as recovered,
    array(
        select detail from waits w
        where r.status = 'failed' and kind = 'effect' and decision is null and waiter = r.run_id
            and w.run_id = any (array(select run_id from earlier_runs(r.run_id) run_id))
    ) as inherited_effects
from runs r left join live l using (run_id) left join ended e using (run_id)
where r.run_id = any (%(ids)s);

-- name: find_unjudged
-- The newest run in a span of time, if it has no verdict.
select run_id from (
    (select run_id, agent from live where run_id between %(first)s and %(last)s
        order by run_id desc limit 1)
    union all
    (select run_id, agent from ended where run_id between %(first)s and %(last)s
        order by run_id desc limit 1)
    order by run_id desc limit 1
) newest
where not exists (select from verdicts where id = run_id || ' ' || agent);
