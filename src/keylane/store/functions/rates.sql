-- Rate limits, as a log of what each has allowed, so that no window has more than its count.

-- Take up to `wanted` places of a limit of `most` in `span` microseconds. If it grants fewer,
-- `next_at` says when the next is free. It waits for the limit's row, and keeps that locked.
create or replace function spend_rate(
    rate text, most integer, span bigint, wanted integer, out granted integer, out next_at bigint
) language plpgsql as $$
declare
    so_far bigint;
    moment bigint;
begin
    insert into rates (name) values (rate)
    on conflict (name) do update set spent = rates.spent returning spent into so_far;
    moment := now_us();
    -- Place n is free once place n - most has left the window.
    select n + most - so_far - 1, expires_at into granted, next_at from rate_spends
    where name = rate and n between so_far + 1 - most and so_far + wanted - most
        and expires_at > moment
    order by n limit 1;
    if not found then
        granted := least(wanted, most);
        next_at := case when granted < wanted then moment + span end;
    end if;
    if granted > 0 then
        delete from rate_spends
        where name = rate and n between so_far + 1 - most and so_far + granted - most;
        insert into rate_spends
        select rate, n, moment + span from generate_series(so_far + 1, so_far + granted) n;
        update rates set spent = so_far + granted where name = rate;
    end if;
end $$;
