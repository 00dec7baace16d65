-- name: read_child_answers
select id, answer, holder, refusal, array(select body from journal where run_id = holder order by n)
from children where parent = %(parent)s and awaited and answer > %(after)s
order by answer limit %(limit)s;

-- name: read_child_id
select run_id from children where id = %(id)s and holder is not null;
