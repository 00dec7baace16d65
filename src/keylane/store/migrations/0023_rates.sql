-- Rate limits. A limit's row is its lock, and counts what it has allowed.
create table rates (
    name text collate "C" primary key,
    spent bigint not null default 0
);

-- One row for each thing that a limit has allowed, until it leaves the window.
create table rate_spends (
    name text collate "C" not null,
    n bigint not null,
    at bigint not null,  -- a limit that is changed counts from here, with its new length
    expires_at bigint not null,
    primary key (name, n)
);
