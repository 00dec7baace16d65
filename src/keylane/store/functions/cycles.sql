-- Which of these rows of `children`, whose parents have just begun to await them, must be refused.
create or replace function child_refusals(ids text[]) returns table (link text, reason text)
language sql as $$
    select null::text, null::text where false
$$;
