-- name: read_child_links
select id from children where id > %(prefix)s and id < %(prefix)s || '~' and holder is not null;

-- name: children_with_approvals
select id from children c
where parent = %(parent)s and awaited and answer is null and has_open_approval(holder);
