-- name: list_waits
select *, token as resume_token, agent as agent_name, name as operation_id from waits
where decision is null and kind = any (%(kinds)s) and (deadline is null or deadline > now_us())
    and (%(agent)s::text is null or agent = any ((select names_of(%(agent)s))::text[]))
    and (%(owners)s::text[] is null or translate(lower(owner), '-.@ ', '____') = any (%(owners)s))
    and (%(after)s::text is null
        or (opened_at, token) > (select opened_at, token from waits where token = %(after)s))
order by opened_at, token limit %(limit)s;

-- name: list_inherited_doubts
select *, token as resume_token, agent as agent_name, name as operation_id from waits
where token = any (%(tokens)s) and kind = 'effect' and decision is null and run_id <> %(run_id)s
order by opened_at, token;

-- name: read_wait
select *, token as resume_token, agent as agent_name from waits where token = %(token)s;

-- name: read_effect
select * from waits where kind = 'effect' and name = %(operation_id)s
order by decision is null desc, opened_at desc limit 1;

-- name: read_signal_wait
select * from waits
where run_id = %(run_id)s and kind = 'signal' and name = %(name)s and decision is null
    and deadline > now_us()
order by opened_at limit 1;

-- name: decide
select decide_wait(%(token)s, %(waiter)s, %(decision)s, %(action)s, %(detail)s::json, %(record)b);

-- name: keep_signal
select keep_signal(%(run_id)s, %(name)s, %(decision)s, %(detail)s::json);

-- name: count_inbox
-- Each only as far as is worth showing.
select (
    select count(*) from (
        select from waits where decision is null and kind = 'approval' and deadline > (select now_us())
        limit %(most)s
    ) approvals
) as approvals, (
    select count(*) from (
        select from waits where decision is null and kind = 'effect' limit %(most)s
    ) effects
) as effects, (
    select count(*) from (select from live where quarantine is not null limit %(most)s) runs
) as quarantined;
