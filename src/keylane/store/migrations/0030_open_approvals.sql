-- Approvals that do not block a conversation. Such a wait `outlives` its run, and its decision
-- starts the `linked_run`. `call` is a digest of the lane, the tool and the arguments, by which an
-- identical call finds it. That is cleared once it is withdrawn, or its linked run is deleted.
alter table waits
    add column outlives boolean,
    add column call text collate "C",
    add column linked_run text collate "C";

create index waits_by_call on waits (call) where call is not null;
create index waits_by_linked_run on waits (linked_run) where call is not null;
create index waits_unlinked on waits (deadline) where call is not null and linked_run is null;
