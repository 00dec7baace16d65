-- Signals that were sent to a key. A row stays until retention, so that a signal which is copied
-- again, by an intake or a recovery, is known.
--   kept     no run's code has had it, though a wait may have been given it
--   taken    the code of `run_id`, or of a run that it retries, has had it
--   expired  it has become a dead letter
--   erased   only its id and its source are left
create table key_signals (
    id text collate "C" primary key,
    n bigint generated always as identity,
    agent text collate "C" not null,
    lane text collate "C" not null,
    name text collate "C" not null,
    state text collate "C" not null default 'kept',
    at bigint not null,  -- when it was routed
    expires_at bigint not null,
    in_doubt boolean not null,  -- a run that a restore forgot may have taken it
    source text,  -- its record's topic, partition, offset and timestamp
    event_id text,
    seen_until bigint,
    sender text,
    body text,  -- the `Signal`, without its value
    decision text,  -- what a wait is given
    -- The last wait that was given it.
    run_id text collate "C",
    token text collate "C",
    given_at bigint,  -- when that wait opened. Zero if the run has only inherited it
    handed boolean not null default false  -- to the code, since then
) with (autovacuum_vacuum_scale_factor = 0.05);

create index key_signals_kept on key_signals (lane, name, n) where state = 'kept';
create index key_signals_due on key_signals (expires_at) where state = 'kept';
create index key_signals_by_run on key_signals (run_id, name, given_at, n) where run_id is not null;

-- The idempotency keys of the signals that were sent to runs.
create table sent_signals (
    run_id text collate "C" not null,
    digest text collate "C" not null,
    awaited boolean not null,
    primary key (run_id, digest)
);
