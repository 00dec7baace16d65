-- What a commit stores beside the journal. Each kind of `Write` has a routine of its own, which
-- takes its runs and their data in the order in which they were made.

-- `commit_with_emits`, for a batch that has writes. They come before its lanes are locked.
create or replace function commit_with_writes(
    worker bigint, number bigint, room integer, greedy boolean,
    run_ids text, checkpoints text, opened json, closed json, moves json, endings json,
    outgoing bytea, successors text, attempts text, receipts bytea[],
    emitted json, records bytea[], kinds text[], writers text[], written text[]
) returns table (claimed text, bodies text, successor text, next_due bigint, left_over boolean)
language plpgsql as $$
begin
    perform share_scheduling();  -- before the worker's row, as everyone takes them
    perform from workers where id = worker and batch < number for no key update;
    if found then
        perform apply_writes(kind, array_agg(run order by place), array_agg(data order by place))
        from unnest(kinds, writers, written) with ordinality given(kind, run, data, place)
        group by kind order by kind;
    end if;
    return query select * from commit_with_emits(
        worker, number, room, greedy, run_ids, checkpoints, opened, closed, moves, endings,
        outgoing, successors, attempts, receipts, emitted, records
    );
end $$;

-- The routine of the kind `x` is `write_x`.
create or replace function apply_writes(kind text, runs text[], data text[]) returns void
language plpgsql as $$
begin
    execute format('select %I($1, $2)', 'write_' || kind) using runs, data;
end $$;
