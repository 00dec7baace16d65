-- Which failures have been dealt with.

alter table ended
    -- The linked run whose success made up for this one. Null while one of its effects is unknown.
    add resolved_by text,
    add resolutions integer not null default 0,  -- how often that has changed
    add link_read boolean not null default false,  -- whether it reflects the end of `retried_as`
    add acknowledged boolean not null default false;  -- of a failed run, with or without a verdict

update ended set acknowledged = true
from verdicts v
where v.verdict in ('uncertain_effect', 'uncertain', 'failed') and v.acknowledged
    and run_id = split_part(v.id, ' ', 1) and status = 'failed';

-- The runs that have failed or whose verdict needs a person, each once, unless a linked run has
-- resolved them or someone has acknowledged them. It has the columns of `runs`.
create view unresolved_runs as
    select run_id, agent, lane, key, status, created_at, started_at, ended_at, error
    from ended where status = 'failed' and resolved_by is null and not acknowledged
    union all
    select r.* from verdicts v, lateral (
        select * from runs where run_id = split_part(v.id, ' ', 1) limit 1
    ) r
    where v.verdict in ('uncertain_effect', 'false_success', 'stuck', 'uncertain')
        and not v.acknowledged and coalesce(v.claimed_at, 0) <= (select now_us()) - 60000000
        and r.agent = split_part(v.id, ' ', 2)
        and not exists (
            select from ended e
            where e.run_id = r.run_id
                and (resolved_by is not null or status = 'failed' and not e.acknowledged)
            offset 0
        );
