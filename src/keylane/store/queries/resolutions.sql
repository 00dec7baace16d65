-- name: unread_links
-- Runs whose linked run has ended. One waits here while an effect that it made or inherited is unknown.
select run_id, xmin::text as version, resolved_by, resolutions from ended e
where retried_as is not null and not link_read
    -- After an upgrade, each link would read the whole table until this is built.
    and (select indisvalid from pg_index where indexrelid = to_regclass('ended_by_link'))
    and not exists (
        select from waits where run_id = e.run_id and kind = 'effect' and decision is null offset 0
    )
    and exists (select from ended where run_id = e.retried_as collate "C" offset 0)
    and not exists (
        select from earlier_runs(e.run_id) earlier, lateral (
            select from waits
            where run_id = earlier collate "C" and kind = 'effect' and decision is null offset 0
        ) doubts
    )
order by run_id limit %(limit)s;

-- name: read_chain
-- An ended run, and those of its linked runs that have ended, in order.
with recursive chain as (
    select run_id, retried_as, 0 as place from ended where run_id = %(run_id)s
    union all
    select e.run_id, e.retried_as, place + 1
    from chain c join ended e on e.run_id = c.retried_as collate "C"
)
select run_id, array(select body from journal j where j.run_id = c.run_id order by n) as bodies
from chain c order by place;

-- name: store_resolution
-- What became of this run's link may also resolve the run before it.
with stored as (
    update ended set link_read = true, resolved_by = %(resolved_by)s, resolutions = %(resolutions)s
    where run_id = %(run_id)s and xmin::text = %(version)s
    returning run_id
), passed_back as (
    update ended set link_read = false where retried_as = %(run_id)s and exists (select from stored)
)
insert into outbox (parcel) select %(record)b::bytea from stored where %(record)b::bytea is not null;

-- name: unreported_resolutions
-- Resolved runs whose verdict does not say so.
select e.run_id, e.agent, e.status, e.ended_at, e.resolved_by, e.resolutions
from verdicts v, lateral (
    select * from ended
    where run_id = split_part(v.id, ' ', 1) and resolved_by is not null offset 0
) e
where v.verdict in ('failed', 'false_success', 'uncertain') and e.agent = split_part(v.id, ' ', 2);

-- name: misjudged_checks
select body from verdicts
where verdict = 'false_success' and strpos(body, '"method":"judged"') > 0;

-- name: unadvised_effects
-- Unknown effects of failed runs that say nothing of a remedy, not even that there is none.
select token, waiter, opened_at from waits w
where kind = 'effect' and decision is null and strpos(detail, '"remedy":') = 0
    and exists (select from ended where run_id = w.waiter and status = 'failed' offset 0)
limit %(limit)s;

-- name: advise_effect
with advised as (
    update waits set detail = left(detail, -1) || ',"remedy":' || %(remedy)s || '}'
    where token = %(token)s and decision is null and detail like '{"%%}'
    returning token
)
insert into outbox (parcel) select %(record)b::bytea from advised where %(record)b::bytea is not null;
