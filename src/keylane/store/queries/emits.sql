-- name: commit_with_emits
select *, case when claimed is null then owed_wakes() end from commit_with_emits(
    %s::bigint, %s::bigint, %s::integer, %s, %s, %s, %s::json, %s::json, %s::json, %s::json, %b,
    %s, %s, %b::bytea[], %s::json, %b::bytea[]
)
where (select put_off_wakes());

-- name: topics_with_emits
-- One step through the index for each topic, however many records wait. The oldest come first.
with recursive waiting as (
    (select topic, n from emits order by topic, n limit 1)
    union all
    select following.* from waiting, lateral (
        select topic, n from emits where topic > waiting.topic order by topic, n limit 1
    ) following
)
select topic from waiting order by n;

-- name: hold_emit_topics
insert into emit_topics as t (topic, holder, until)
select topic, %(holder)s, now_us() + %(lease)s from unnest(%(topics)s::text[]) topic order by topic
on conflict (topic) do update set holder = excluded.holder, until = excluded.until
where t.holder = excluded.holder or t.until < now_us()
returning topic, (select count(*) from emits where topic = t.topic) as waiting;

-- name: release_emit_topics
update emit_topics set until = 0 where topic in (
    select topic from emit_topics where holder = %(holder)s order by topic for update
);

-- name: note_refusal
update emit_topics set refusal = %(refusal)s
where topic = %(topic)s and refusal is distinct from %(refusal)s;

-- name: next_emits
-- Up to 4 MB of a topic's oldest records.
select e.id, e.run_id, e.agent, e.topic, e.at, e.record, e.n, s.rejected,
    exists (select from erased_runs where run_id = e.run_id) as erased
from (
    select *, sum(octet_length(record)) over (order by n) - octet_length(record) as before
    from (select * from emits where topic = %(topic)s order by n limit %(limit)s) oldest
) e left join settled_emits s using (id)
where before < 4000000 order by n;

-- name: name_emits
-- Those with these ids, or all.
select id, run_id, agent, topic, at from emits
where %(ids)s::text[] is null or id = any (%(ids)s::text[]) order by n;

-- name: settle_emits
with gone as (
    delete from emits where id = any (%(ids)s::text[]) returning id, run_id
), rejected as (
    insert into settled_emits select id, run_id, true, now_us(), id = any (%(keyless)s::text[])
    from gone where id = any (%(rejected)s::text[]) on conflict do nothing
)
insert into outbox (parcel) select %(receipts)b where exists (select from gone);

-- name: remember_emits
insert into settled_emits select *, now_us()
from unnest(%(ids)s::text[], %(run_ids)s::text[], %(rejected)s::boolean[]) on conflict do nothing;

-- name: note_replayed_emits
insert into settled_emits select id, null, false, now_us() from unnest(%(ids)s::text[]) id
on conflict (id) do update set rejected = false, keyless = false;

-- name: inherit_emits
-- Of these records, those that their topics do not have. The run is told what becomes of them.
with lacking as (
    select given.*, s.id is not null as rejected, coalesce(s.keyless, false) as keyless
    from unnest(%(ids)s::text[], %(topics)s::text[], %(ats)s::bigint[]) given(id, topic, at)
        left join settled_emits s on s.id = given.id collate "C" and s.rejected
    where s.id is not null or exists (select from emits where id = given.id collate "C")
), kept as (
    insert into inherited_emits select id, %(run_id)s, %(agent)s, topic, at, rejected from lacking
    on conflict do nothing
)
select id, rejected, keyless from lacking;

-- name: news_for_heirs
-- `rejected` is null for a record that its topic took at once.
select i.id, i.run_id, i.agent, i.topic, i.at, s.rejected, s.keyless,
    exists (select from runs where run_id = i.run_id)
        and not exists (select from erased_runs where run_id = i.run_id) as kept
from inherited_emits i left join settled_emits s using (id)
where not exists (select from emits where id = i.id) and not (told_rejected and s.rejected is true);

-- name: tell_heirs
with told as (
    select * from unnest(%(ids)s::text[], %(run_ids)s::text[], %(rejected)s::boolean[])
        given(id, run_id, rejected)
), noted as (
    update inherited_emits set told_rejected = true
    where (id, run_id) in (select id, run_id from told where rejected)
), done as (
    delete from inherited_emits where (id, run_id) in (select id, run_id from told where not rejected)
)
insert into outbox (parcel) select %(receipts)b::bytea where %(receipts)b::bytea is not null;

-- name: forget_emits
with topics as (
    delete from emit_topics where topic in (
        select topic from emit_topics where until < now_us() - %(age)s for update skip locked
    )
), heirs as (
    delete from inherited_emits i where not exists (select from runs where run_id = i.run_id)
)
delete from settled_emits s
where at < now_us() - %(age)s and not exists (select from runs where run_id = s.run_id)
    and not exists (select from inherited_emits where id = s.id);

-- name: read_deliveries
-- Of these records, those that their topics do not have.
select id, false as rejected, refusal from emits left join emit_topics using (topic)
where id = any (%(ids)s::text[])
union all
select id, true, null from settled_emits where rejected and id = any (%(ids)s::text[]);
