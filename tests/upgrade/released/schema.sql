create table if not exists migrations (version integer primary key, applied_at timestamptz not null);

-- Times are microseconds since the epoch, by the database's clock. Free text (keys, errors,
-- decisions) is stored as JSON in text columns, which carries NUL and keeps the order of fields.

create table deployments (
    id text primary key,
    introduced_at bigint not null
);

create table deployed_agents (
    deployment text not null references deployments on delete cascade,
    agent text not null,
    slots integer not null,
    definition text not null,
    primary key (deployment, agent)
);

-- One row is one lease, covering every run that the worker owns. The id is the fencing number: it
-- is never reused, and every write by a worker locks its row first.
create table workers (
    id bigint generated always as identity primary key,
    deployment text not null references deployments,
    name text not null,
    renewed_at bigint not null,
    expires_at bigint not null,
    draining boolean not null default false,
    batch bigint not null default 0  -- its latest commit, so that one can be sent again safely
);

create table paused_agents (
    agent text primary key,
    paused_by text not null,
    paused_at bigint not null
);

-- Runs that have not ended. The rows are narrow because they are rewritten at every move.
--   held       the scheduler may still drop or replace it
--   queued     waits for an earlier run of its lane
--   ready      has the key, and waits for a slot
--   running    has a slot and an owner
--   lingering  has an owner but no slot: a cut-off call is still executing
--   waiting    suspended until `due` or a decision
create table live (
    run_id text collate "C" primary key,
    agent text collate "C" not null,
    lane text collate "C" not null,
    seq bigint not null,
    key text,
    state text collate "C" not null,
    created_at bigint not null,
    started_at bigint,
    due bigint,  -- ready: since when; waiting: until when
    deployment text,
    owner bigint,
    batch bigint,  -- the owner's commit that claimed it
    mail integer not null default 0,  -- decisions and requests since it was claimed
    request text,  -- cancel or recover
    quarantine text
) with (autovacuum_vacuum_scale_factor = 0.05);

create index live_by_lane on live (lane, seq);
create index live_ready on live (agent, (started_at is null), due, run_id)
    where state = 'ready' and quarantine is null;
create index live_owned on live (agent, state) where owner is not null;
create index live_timers on live (due) where state = 'waiting';
create index live_mail on live (owner) where mail > 0 and owner is not null;
create index live_suspended on live (run_id) where started_at is not null and state <> 'running';
create index live_quarantined on live (run_id) where quarantine is not null;

create table ended (
    run_id text collate "C" primary key,
    agent text collate "C" not null,
    lane text collate "C" not null,
    key text,
    status text collate "C" not null,
    created_at bigint not null,
    started_at bigint,
    ended_at bigint not null,
    error text,
    retried_as text
);

create index ended_by_agent on ended (agent, run_id);
create index ended_by_lane on ended (lane);
create index ended_badly on ended (status, run_id) where status <> 'completed';

create view runs as
    select run_id, agent, lane, key,
        case
            when quarantine is not null then 'quarantined'
            when state = 'running' then 'running'
            when started_at is null then 'queued'
            else 'waiting'
        end as status,
        created_at, started_at, null::bigint as ended_at, null::text as error
    from live
    union all
    select run_id, agent, lane, key, status, created_at, started_at, ended_at, error from ended;

-- A run's record and its audit history: the admission, then checkpoints. Only ever appended to.
create table journal (
    run_id text collate "C" not null,
    n bigint generated always as identity,
    body text not null,
    primary key (run_id, n)
);

-- What someone outside the run can decide: approvals, signals and unknown effects.
create table waits (
    token text collate "C" primary key,
    run_id text collate "C" not null,
    waiter text collate "C" not null,  -- the run to wake: a linked run waits on an inherited effect
    agent text not null,
    kind text not null,
    name text collate "C" not null,  -- the signal's name, or the effect's operation id
    owner text,
    deadline bigint,
    detail text not null,
    opened_at bigint not null,
    decision text
);

create index waits_by_run on waits (run_id);
create index waits_open on waits (kind, opened_at, token) where decision is null;
create index waits_by_operation on waits (name) where kind = 'effect';

-- Signals that came before their run waited for them.
create table signals (
    run_id text collate "C" not null,
    n bigint generated always as identity,
    name text not null,
    decision text not null,
    primary key (run_id, n)
);

-- Ended runs whose deliverable an operator wants checked again.
create table rechecks (
    run_id text collate "C" primary key,
    agent text not null
);

-- Run ids that were handed to a sender whose event turned out to be a duplicate.
create table duplicates (
    run_id text collate "C" primary key,
    original text collate "C" not null
);

-- Records for Kafka, written in the transaction that caused them.
create table outbox (
    id bigint generated always as identity primary key,
    parcel bytea not null
);

-- Receipts repeat themselves, so lz4 saves most of their writing. The other method costs more than
-- it saves.
do $$
begin
    alter table outbox alter parcel set compression lz4;
exception when feature_not_supported then
    alter table outbox alter parcel set storage external;
end $$;

create sequence outbox_clock;  -- when a relay last began a round

create table dispatch_positions (
    partition integer primary key,
    next_offset bigint not null
);

-- Each function that a worker uses is called as one statement, so a client that freezes holds no
-- lock. Whatever changes which runs may start takes the environment's one scheduling lock.
--
-- Lists of JSON documents arrive joined by the record separator, U+001E, which JSON cannot hold.

create function now_us() returns bigint language sql volatile as $$
    select (date_part('epoch', clock_timestamp()) * 1000000)::bigint
$$;

create function lock_scheduling() returns void language plpgsql as $$
begin
    perform pg_advisory_xact_lock(hashtext(current_schema()), 1);
end $$;

create function wake_workers(reason text default '') returns void language plpgsql as $$
begin
    perform pg_notify(current_schema(), reason);
end $$;

create function active_deployment() returns text language plpgsql as $$
begin
    return (
        select d.id from workers w join deployments d on d.id = w.deployment
        where not w.draining order by d.introduced_at desc limit 1
    );
end $$;

-- Give each lane's key to its earliest run, if that run may have it.
create function promote(lanes text[]) returns void language plpgsql as $$
declare
    moment bigint := now_us();
begin
    update live set state = 'ready', due = moment
    where ctid = any (array(
        select head.ctid from (select distinct unnest(lanes) as lane) l,
        lateral (select ctid, state from live where lane = l.lane order by seq limit 1) head
        where head.state = 'queued'
    ));
end $$;

create function append_journal(run_ids text, bodies text) returns void language plpgsql as $$
begin
    insert into journal (run_id, body)
    select * from unnest(string_to_array(run_ids, ' '), string_to_array(bodies, E'\x1e'));
end $$;

-- A journal entry about something that was done to a run from outside.
create function note(action text, detail json default '{}') returns text language sql as $$
    select json_build_object('type', 'note', 'v', 1, 'at', now_us(), 'action', action,
        'detail', detail)::text
$$;

create function end_runs(endings json) returns void language plpgsql as $$
declare
    lanes text[];
begin
    with gone as (
        delete from live l
        using json_to_recordset(endings) e(run_id text, status text, at bigint, error text)
        where l.run_id = e.run_id
        returning l.run_id, l.agent, l.lane, l.key, e.status, l.created_at, l.started_at, e.at,
            e.error
    ), kept as (
        insert into ended (run_id, agent, lane, key, status, created_at, started_at, ended_at, error)
        select * from gone
    )
    select array_agg(lane) into lanes from gone;
    perform promote(lanes);
end $$;

-- Tell a run that something was decided for it, whether it is suspended or executing.
create function deliver_mail(run text) returns void language plpgsql as $$
begin
    update live set
        mail = mail + 1,
        due = case when state = 'waiting' then now_us() else due end,
        state = case when state = 'waiting' then 'ready' else state end
    where run_id = run;
    perform wake_workers('mail');
end $$;

create function open_waits(opened json) returns void language plpgsql as $$
declare
    wait waits;
    early text;
begin
    for wait in select * from json_populate_recordset(null::waits, opened) loop
        if wait.kind = 'signal' then
            delete from signals where run_id = wait.run_id and n = (
                select min(n) from signals where run_id = wait.run_id and name = wait.name
            ) returning decision into early;
            wait.decision := early;
        end if;
        insert into waits select wait.*
        on conflict (token) do update set waiter = excluded.waiter
        returning decision into early;
        if early is not null then
            perform deliver_mail(wait.waiter);
        end if;
    end loop;
end $$;

-- Everything that a batch of runs has done since its last commit.
create function apply_changes(
    run_ids text, checkpoints text, opened json, closed json, moves json, endings json,
    outgoing bytea
) returns void language plpgsql as $$
begin
    if run_ids is not null then
        perform append_journal(run_ids, checkpoints);
    end if;
    if opened is not null then
        perform open_waits(opened);
    end if;
    if closed is not null then
        update waits w set decision = c.decision
        from json_to_recordset(closed) c(token text, decision text)
        where w.token = c.token and w.decision is null;
    end if;
    if moves is not null then
        -- A run that asks to wait, but has mail that it has not seen, is ready again at once.
        update live l set
            state = case when m.state = 'waiting' and l.mail > m.mail then 'ready' else m.state end,
            due = case when m.state = 'waiting' and l.mail <= m.mail then m.due else now_us() end,
            owner = case when m.state = 'lingering' then l.owner end,
            quarantine = m.quarantine
        from json_to_recordset(moves) m(
            run_id text, state text, due bigint, mail integer, quarantine text
        )
        where l.run_id = m.run_id;
    end if;
    if endings is not null then
        perform end_runs(endings);
    end if;
    if outgoing is not null then
        insert into outbox (parcel) values (outgoing);
    end if;
end $$;

-- These tables swing between empty and huge faster than statistics follow, and a cached plan that
-- was made for an empty table would scan a huge one. So the hot functions always use their indexes.
create procedure pin_plans(name text) language plpgsql as $$
begin
    execute format(
        'alter function %I set enable_seqscan = off set enable_bitmapscan = off '
        'set enable_hashjoin = off set enable_mergejoin = off set jit = off '
        'set enable_sort = off set plan_cache_mode = force_generic_plan', name
    );
end $$;

-- `session_id` names an agent and a key. `life` is never reused, so a run that opened a session
-- cannot write to the one that took its place after a delete or an expiry.
create table sessions (
    life bigint generated always as identity primary key,
    session_id text collate "C" not null unique,
    agent text collate "C" not null,
    key text,  -- as JSON, shortened to be shown; null for the agent's shared session
    runs bigint not null default 0,  -- that have saved a turn
    opened_by text collate "C" not null,  -- the latest run to open it
    writer text,  -- of the latest turn, so that a save can be sent again
    prompt_tokens bigint not null default 0,
    summary text,
    summarised bigint not null default 0,  -- the summary stands for the turns up to this one
    browser_state text,
    created_at bigint not null,
    active_at bigint not null,
    expires_at bigint
);

create index sessions_by_expiry on sessions (expires_at) where expires_at is not null;
create index sessions_never_saved on sessions (active_at) where runs = 0;

-- What one run added. A row is written once, so a save costs the same in a session of any length.
create table session_turns (
    life bigint not null references sessions on delete cascade,
    number bigint not null,
    writer text not null,
    body text not null,
    primary key (life, number)
);

-- A session is not inactive while the run that opened it goes on, however long that waits.
create function session_is_idle(s sessions) returns boolean language sql stable as $$
    select not exists (select from live where run_id = s.opened_by)
$$;

-- A copy of the verdicts topic, for lists and counts. The topic stays the truth.

create table verdicts (
    id text collate "C" primary key,  -- the run id, a space, and the workflow id
    verdict text collate "C" not null,
    acknowledged boolean not null,
    at bigint not null,
    ended_in bigint not null,  -- the minute since the epoch, or 0 while the run has not ended
    body text not null,  -- the record, as the topic has it
    claimed_by text,  -- who has sent an acknowledgement that the topic does not show yet
    claimed_at bigint
);

create index verdicts_by_verdict on verdicts (verdict, acknowledged, at);

create table verdict_counts (
    verdict text collate "C" not null,
    acknowledged boolean not null,
    runs bigint not null,
    primary key (verdict, acknowledged)
);

-- The last two hours. A minute in which no verdict changed has no backlog figures.
create table activity (
    minute bigint primary key,
    ended bigint not null default 0,
    first_backlog bigint,
    peak_backlog bigint
);

create table verdict_position (
    offsets text not null,  -- JSON: the next offset of each partition
    copied_at bigint
);

insert into verdict_position values ('{}', null);

create function needs_person(verdict text, acknowledged boolean) returns boolean
language sql immutable as $$
    select verdict in ('uncertain_effect', 'false_success', 'stuck', 'uncertain')
        and not acknowledged
$$;

create function backlog() returns bigint language sql as $$
    select coalesce(sum(runs), 0)::bigint from verdict_counts where verdict = 'queued'
$$;

-- Copy a stretch of the topic, unless another process has moved the position. `ids` names the runs
-- that have a verdict and then those that have lost theirs; the other lists cover the first kind.
create function copy_verdicts(
    expected text, reached text, ids text, names text, acknowledgements text, times text,
    minutes text, bodies text, tally json
) returns boolean language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
declare
    this_minute bigint := now_us() / 60000000;
    changed text[] := string_to_array(ids, E'\x1e');
    before bigint;
begin
    update verdict_position set offsets = reached, copied_at = now_us() where offsets = expected;
    if not found then
        return false;
    end if;
    before := backlog();

    with gone as (
        delete from verdicts where id = any (changed) returning verdict, acknowledged, ended_in
    ), changes as (
        select verdict, acknowledged, ended_in, -count(*) as runs from gone group by 1, 2, 3
        union all
        select item ->> 0, (item ->> 1)::boolean, (item ->> 2)::bigint, (item ->> 3)::bigint
        from json_array_elements(tally) item
    ), counted as (
        insert into verdict_counts as c
        select verdict, acknowledged, sum(runs) from changes group by 1, 2
        on conflict (verdict, acknowledged) do update set runs = c.runs + excluded.runs
    )
    insert into activity as a (minute, ended)
    select ended_in, sum(runs) from changes where ended_in > this_minute - 120 group by 1
    on conflict (minute) do update set ended = a.ended + excluded.ended;

    insert into verdicts (id, verdict, acknowledged, at, ended_in, body)
    select * from (
        select unnest(changed), unnest(string_to_array(names, ' ')) as verdict,
            unnest(string_to_array(acknowledgements, ' '))::boolean,
            unnest(string_to_array(times, ' '))::bigint,
            unnest(string_to_array(minutes, ' '))::bigint,
            unnest(string_to_array(bodies, E'\x1e'))
    ) copied
    where verdict is not null;

    insert into activity as a (minute, first_backlog, peak_backlog)
    values (this_minute, before, greatest(before, backlog()))
    on conflict (minute) do update set
        first_backlog = coalesce(a.first_backlog, excluded.first_backlog),
        peak_backlog = greatest(a.peak_backlog, excluded.peak_backlog);
    delete from activity where minute <= this_minute - 120;
    return true;
end $$;

-- Where to read on from. Kafka keeps a tombstone for a day, so a copy that has stood still for
-- that long starts over. What needs a person stays meanwhile, as it keeps its run from retention.
create function locate_verdicts() returns text language plpgsql as $$
begin
    update verdict_position set offsets = '{}', copied_at = null
    where copied_at < now_us() - 86400000000;
    if found then
        delete from verdicts where not needs_person(verdict, acknowledged);
        delete from verdict_counts where not needs_person(verdict, acknowledged);
    end if;
    return (select offsets from verdict_position);
end $$;

-- How a worker takes runs. All of this happens under the scheduling lock.

-- Make the runs whose timer is due ready, a bounded number at a time. Returns the next timer.
create function wake_sleepers() returns bigint language plpgsql as $$
declare
    moment bigint := now_us();
begin
    update live set state = 'ready' where run_id = any (array(
        select run_id from live where state = 'waiting' and due <= moment order by due limit 2000
    ));
    return (select due from live where state = 'waiting' and due is not null order by due limit 1);
end $$;

-- `is true` and `is false` match the index's expression, where `= false` would be rewritten.
create view woken_runs as
    select * from live where state = 'ready' and quarantine is null and (started_at is null) is false;
create view fresh_runs as
    select * from live where state = 'ready' and quarantine is null and (started_at is null) is true;

-- Take up to `room` ready runs:
--   - within each agent's slots, and unless `greedy`, within this worker's share of them;
--   - runs that have started go first, and stay on their deployment while it has a worker;
--   - the others start only on the active deployment, and only if their agent is not paused.
-- `left_over` says that free slots and ready runs may remain for other workers.
create function claim(me workers, room integer, greedy boolean, out ids text[], out left_over boolean)
language plpgsql as $$
declare
    manned text[] := array(  -- each worker's deployment, the active one first
        select d.id from workers w join deployments d on d.id = w.deployment
        where not w.draining order by d.introduced_at desc
    );
    active boolean := me.deployment = manned[1];
    peers integer := cardinality(array_positions(manned, me.deployment));
    moment bigint := now_us();
    a record;
    free integer;  -- the agent's slots that nobody has, or is about to take
    quota integer;  -- how many of the agent's runs this worker may take now
    taken text[];
begin
    ids := '{}';
    left_over := false;
    -- `offset 0` keeps each `exists` a probe for one agent, never a scan for all of them.
    for a in
        select mine.agent, used.*,
            coalesce(
                (select slots from deployed_agents where deployment = manned[1] and agent = mine.agent),
                mine.slots
            ) as slots,
            exists (select from woken_runs where agent = mine.agent offset 0) as any_woken,
            exists (select from paused_agents where agent = mine.agent) as paused
        from deployed_agents mine, lateral (
            select count(*) as used, count(*) filter (where owner = me.id) as used_here
            from live where agent = mine.agent and state = 'running' and owner is not null
        ) used
        where mine.deployment = me.deployment and exists (
            select from live where agent = mine.agent and state = 'ready' and quarantine is null
            offset 0
        )
        order by random()
    loop
        free := a.slots - a.used;
        continue when free <= 0;
        quota := least(free, room - cardinality(ids));
        if not greedy then
            quota := least(quota, ceil(a.slots::float / greatest(peers, 1)) - a.used_here);
        end if;
        quota := greatest(quota, 0);

        taken := '{}';
        if a.any_woken then
            -- One that belongs to another deployment keeps a slot free until its worker comes.
            select coalesce(array_agg(run_id) filter (
                where deployment = me.deployment or (active and deployment <> all (manned))
            ), '{}'), free - count(*)
            into taken, free
            from (
                select * from woken_runs where agent = a.agent order by due, run_id limit free
            ) first;
        end if;
        if active and not a.paused then
            taken := taken || array(
                select run_id from fresh_runs where agent = a.agent
                order by due, run_id limit least(free, quota + 1)
            );
        end if;
        left_over := left_over or cardinality(taken) > quota or peers < cardinality(manned);
        ids := ids || taken[:quota];
    end loop;

    if cardinality(ids) > 0 then
        update live set state = 'running', owner = me.id, batch = me.batch, mail = 0,
            request = nullif(request, 'recover'), deployment = me.deployment,
            started_at = coalesce(started_at, moment)
        where run_id = any (ids);
    end if;
end $$;

-- A worker's group commit: store its changes, then claim. The first row returned has no run id and
-- says when to ask again; the others are the claimed runs, with their journals.
--
-- A busy key would pay two commits a run, one to claim it and one for its attempt. So a small claim
-- also shows each run's successor, whose attempt the worker sends along with the run's end.
create function commit_batch(
    worker bigint, number bigint, room integer, greedy boolean,
    run_ids text, checkpoints text, opened json, closed json, moves json, endings json,
    outgoing bytea, successors text, attempts text, receipts bytea[]
) returns table (claimed text, bodies text, successor text, next_due bigint, left_over boolean)
language plpgsql as $$
declare
    moved boolean := coalesce(moves, endings) is not null;
    me workers;
    taken record;
    ids text[];
begin
    if moved or room > 0 or coalesce(opened, closed) is not null then
        perform lock_scheduling();
    end if;
    update workers set batch = number where id = worker and batch < number returning * into me;
    if found then
        perform apply_changes(run_ids, checkpoints, opened, closed, moves, endings, outgoing);
        if moved or room > 0 then
            select due into next_due from live
            where state = 'waiting' and due is not null order by due limit 1;
            if next_due <= now_us() then
                next_due := wake_sleepers();
                moved := true;
            end if;
            taken := claim(me, room, greedy);
            ids := taken.ids;
            left_over := taken.left_over;
            if successors is not null then
                with begun as (
                    select * from unnest(
                        string_to_array(successors, ' '), string_to_array(attempts, E'\x1e'), receipts
                    ) s(id, body, parcel)
                    where id = any (ids) and (select count(*) from journal where run_id = id) = 1
                ), stored as (
                    insert into journal (run_id, body) select id, body from begun
                )
                insert into outbox (parcel) select parcel from begun;
            end if;
            if moved and left_over and exists (select from workers where id <> worker) then
                perform wake_workers();
            end if;
        end if;
    elsif exists (select from workers where id = worker) then
        -- This batch was committed before, and its answer was lost.
        ids := array(select run_id from live where owner = worker and batch = number);
    else
        raise exception 'the lease of worker % was taken over', worker using errcode = 'KL001';
    end if;
    return next;
    return query
        select id, (select string_agg(body, E'\x1e' order by n) from journal where run_id = id),
            case when cardinality(ids) <= 8 then (
                select case when octet_length(body) < 16384 then body end from journal
                where run_id = (
                    select behind.run_id from live own, lateral (
                        select run_id, state from live where lane = own.lane and seq > own.seq
                        order by seq limit 1
                    ) behind
                    where own.run_id = id and behind.state = 'queued'
                )
                order by n limit 1
            ) end,
            null::bigint, null::boolean
        from unnest(ids) id;
end $$;

call pin_plans('commit_batch');

-- Copy a stretch of the dispatch topic, unless another process has moved one of its positions.
create function admit(
    positions json, run_ids text, bodies text, admitted json, released text[], dismissed json,
    repeated json
) returns boolean language plpgsql as $$
declare
    moment bigint;
    lanes text[];
begin
    perform lock_scheduling();
    if exists (
        select from json_to_recordset(positions) p(partition integer, expected bigint)
        join dispatch_positions stored using (partition)
        where stored.next_offset <> p.expected
    ) then
        return false;
    end if;
    insert into dispatch_positions
    select * from json_to_recordset(positions) p(partition integer, next_offset bigint)
    on conflict (partition) do update set next_offset = excluded.next_offset;

    moment := now_us();
    perform append_journal(run_ids, bodies);
    with added as (
        insert into live (run_id, agent, lane, seq, key, state, created_at, due)
        select *, moment from json_to_recordset(admitted) a(
            run_id text, agent text, lane text, seq bigint, key text, state text, at bigint
        )
        on conflict do nothing
        returning lane, state
    )
    select array_agg(lane) into lanes from added where state = 'queued';
    if released is not null then
        with freed as (
            update live set state = 'queued' where run_id = any (released) and state = 'held'
            returning lane
        )
        select lanes || array_agg(lane) into lanes from freed;
    end if;
    if dismissed is not null then
        perform end_runs(dismissed);
    end if;
    if lanes is not null then
        perform promote(lanes);
    end if;
    if repeated is not null then
        insert into duplicates
        select * from json_to_recordset(repeated) d(run_id text, "of" text) on conflict do nothing;
    end if;
    perform wake_workers();
    return true;
end $$;

call pin_plans('admit');

-- End these workers' leases, and make their runs ready for others.
create function release_workers(ids bigint[]) returns void language plpgsql as $$
declare
    lost workers;
begin
    perform lock_scheduling();
    for lost in delete from workers where id = any (ids) returning * loop
        with freed as (
            update live set state = 'ready', owner = null, due = now_us()
            where owner = lost.id returning run_id
        )
        insert into journal (run_id, body)
        select run_id,
            note('lease_lost', json_build_object('worker', lost.id, 'last_seen', lost.renewed_at))
        from freed;
    end loop;
    perform wake_workers();
end $$;

create function take_over_expired() returns void language plpgsql as $$
begin
    if exists (select from workers where expires_at < now_us()) then
        -- A worker that froze while a large answer was on its way to it still holds the lock.
        perform pg_terminate_backend(s.pid) from pg_stat_activity s, workers w
        where w.expires_at < now_us() and s.usename = current_user
            and s.datname = current_database() and s.state = 'active'
            and s.application_name = current_schema() || ':' || w.id;
        perform lock_scheduling();
        perform release_workers(
            array(select id from workers where expires_at < now_us() for update)
        );
    end if;
end $$;

-- Quarantine some of the runs of agents that the active deployment does not have. A run that has
-- started is left alone while its own deployment has a worker. Returns those it took.
create function quarantine_removed(agents text[]) returns setof text language plpgsql as $$
declare
    reasons constant json := '["its agent was removed"]';
    manned text[] := array(select deployment from workers where not draining);
    candidates text[] := array(  -- found before the lock is taken, because no index leads to them
        select run_id from live
        where agent = any (agents) and quarantine is null and owner is null
            and (deployment is null or deployment <> all (manned))
        limit 500
    );
begin
    if cardinality(candidates) = 0 then
        return;
    end if;
    perform lock_scheduling();
    return query with held as (
        update live l set quarantine = reasons::text
        where run_id = any (candidates) and quarantine is null and owner is null and not exists (
            select from deployed_agents
            where agent = l.agent and deployment = coalesce((select active_deployment()), deployment)
        )
        returning run_id
    )
    insert into journal (run_id, body)
    select run_id, note('quarantined', json_build_object('reasons', reasons)) from held
    returning run_id;
end $$;
