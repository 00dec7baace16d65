-- A child has whatever its parent gave it, so an erasure of the parent must reach it.

create or replace function is_stored_or_coming(run text) returns boolean language plpgsql stable as $$
begin
    return exists (select from runs where run_id = run collate "C") or exists (
        select from children where holder = run collate "C" and submit is not null
    );
end $$;

-- Before retention removes a run, with the others that are `leaving`: its children take over its
-- `digests`, its own origins, and its link to its parent.
create or replace function hand_down_origins(run text, digests text[], leaving text[])
returns void language plpgsql as $$
begin
    insert into child_origins
    select origin, below.run_id from (
        select unnest(digests) collate "C"
        union select origin from child_origins where run_id = run collate "C"
        union select parent from children where run_id = run collate "C" or holder = run collate "C"
        except select unnest(leaving)
    ) above(origin), (
        select run_id from children where parent = run collate "C"
        union select run_id from child_origins where origin = run collate "C"
    ) below
    where is_stored_or_coming(below.run_id)
    on conflict do nothing;
end $$;

-- Of these runs, the delayed children that had yet to be sent, and now never will be.
create or replace function drop_unsent_children(ids text[]) returns setof text language plpgsql as $$
begin
    return query with dropped as (
        update children set due = null, submit = null, refusal = 'it was erased',
            answer = nextval('child_answers')
        where holder = any (ids) and due is not null
        returning holder
    )
    select holder from dropped;
end $$;

-- Before these erased runs are removed: the children that they have started since join the erasure.
create or replace function erase_children(ids text[]) returns void language plpgsql as $$
begin
    perform drop_unsent_children(array(select holder from children where parent = any (ids)));
    insert into erased_runs (run_id, erasure)
    select below.run_id, erasure from erased_runs r, lateral (
        select run_id from children where parent = r.run_id
        union select run_id from child_origins where origin = r.run_id
    ) below
    where r.run_id = any (ids) and is_stored_or_coming(below.run_id)
    order by 1 on conflict do nothing;
end $$;
