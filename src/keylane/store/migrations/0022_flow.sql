-- Tables are changed in the order in which a running worker's commit locks them.

alter table live
    add column tenant text collate "C",  -- as JSON, like `key`. Null if its event names none
    add column priority float not null default 0;

alter table ended
    add column tenant text collate "C",
    add column restarted_as text collate "C",  -- the run whose journal holds a part of this one's
    -- If it asked a model: tokens in and out, the dollars that are known, and unpriced requests.
    add column used numeric[];

-- Under these modes it matters to a sender when the scheduler hears of a run's end.
alter table deployed_agents drop column dismisses;
alter table deployed_agents add column dismisses boolean not null
    generated always as (definition ~ '"on_conflict":"(drop|coalesce|collect)"') stored;
create index deployed_agents_dismissing on deployed_agents (agent) where dismisses;
