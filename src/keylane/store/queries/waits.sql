-- name: list_waits
select *, token as resume_token, agent as agent_name, name as operation_id,
    (select key from runs where run_id = waits.run_id limit 1) as key,
    (select status from runs where run_id = waiter limit 1) as waiter_status,
    (select run_id from ended where run_id = waiter and status = 'failed'
        and standing_link(retried_as) is null) as retriable,
    case when kind = 'effect' then array(
        select decision from waits earlier
        where kind = 'effect' and name = waits.name and decision is not null
            and starts_with(token, name)
        order by opened_at desc
    ) end as earlier_decisions
from waits
where decision is null and kind = any (%(kinds)s)
    and (deadline is null or deadline > (select now_us()))
    and (%(agent)s::text is null or agent = any ((select names_of(%(agent)s))::text[]))
    and (%(owners)s::text[] is null or translate(lower(owner), '-.@ ', '____') = any (%(owners)s))
    and (%(runs)s::text[] is null or run_id = any (%(runs)s))
    and (%(tokens)s::text[] is null or token = any (%(tokens)s))
    and (%(after)s::text is null or (opened_at, token) > (
        split_part(%(after)s, '-', 1)::bigint, substr(%(after)s, strpos(%(after)s, '-') + 1)
    ))
order by opened_at, token limit %(limit)s;

-- name: count_waits
select count(*) from (
    select from waits
    where decision is null and kind = any (%(kinds)s)
        and (deadline is null or deadline > (select now_us()))
        and (%(agent)s::text is null or agent = any ((select names_of(%(agent)s))::text[]))
        and (%(owners)s::text[] is null
            or translate(lower(owner), '-.@ ', '____') = any (%(owners)s))
    limit %(most)s
) counted;

-- name: read_wait
select *, token as resume_token, agent as agent_name from waits where token = %(token)s;

-- name: read_effect
-- By its resume token, or else the latest doubt about an operation.
select *, (select status from runs where run_id = waiter limit 1) as waiter_status from waits
where kind = 'effect' and (token = %(id)s or name = %(id)s)
order by decision is null desc, opened_at desc limit 1;

-- name: read_effect_decisions
select decision from waits
where kind = 'effect' and name = %(operation_id)s and decision is not null order by opened_at desc;

-- name: read_signal_wait
select * from waits
where run_id = %(run_id)s and kind = 'signal' and name = %(name)s and decision is null
    and deadline > now_us()
order by opened_at limit 1;

-- name: decide
select decide_wait(%(token)s, %(waiter)s, %(decision)s, %(action)s, %(detail)s::json, %(record)b);

-- name: keep_signal
select keep_signal(%(run_id)s, %(name)s, %(decision)s, %(detail)s::json);
