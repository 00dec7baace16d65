-- The slots of an agent that one worker may fill without asking the others. See functions/shares.sql.
create table shares (
    agent text collate "C" not null,  -- as the worker's deployment names it
    worker bigint not null references workers on delete cascade,
    slots integer not null,
    primary key (agent, worker)
);

create index shares_by_worker on shares (worker);
