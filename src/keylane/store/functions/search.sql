-- The digest of an admission's event id, from its last field. An index depends on this.
create or replace function event_id_of(admission text) returns text language sql immutable as $$
    select substr(nullif(split_part(right(admission, 70), ',"seen":["', 2), ''), 1, 32)
$$;
