-- Rate limits, as a log of what each has allowed, so that no window has more than its count.

-- When a limit of `most` in `span` microseconds next has a place, or null if it has one at `moment`.
-- Place n is free once place n - most has left the window.
create or replace function rate_free_at(rate text, most integer, span bigint, moment bigint)
returns bigint language plpgsql stable as $$
begin
    return (
        select at + span from rate_spends
        where name = rate and n = (select spent from rates where name = rate) + 1 - most
            and at + span > moment
    );
end $$;

-- Take places that the caller has found free, under a lock that keeps them so.
create or replace function log_rate(
    rate text, most integer, span bigint, places integer, moment bigint
) returns void language plpgsql as $$
declare
    last bigint;
begin
    insert into rates (name, spent) values (rate, places)
    on conflict (name) do update set spent = rates.spent + places returning spent into last;
    delete from rate_spends where name = rate and n between last - places + 1 - most and last - most;
    insert into rate_spends (name, n, at, expires_at)
    select rate, n, moment, moment + span from generate_series(last - places + 1, last) n;
end $$;

-- Delete what has left its window, and the limits that then have nothing. It takes the next `batch`
-- limits after a name, waits for no lock, and returns the last name.
create or replace function sweep_rates(after text, batch integer) returns text language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
    rate text;
    moment bigint := now_us();
begin
    for rate in select name from rates where name > after order by name limit batch loop
        delete from rate_spends where name = rate and n = any (array(
            select n from rate_spends where name = rate and expires_at < moment
            for update skip locked
        ));
        if not exists (select from rate_spends where name = rate) then
            perform from rates where name = rate for update skip locked;
            if found and not exists (select from rate_spends where name = rate) then
                delete from rates where name = rate;
            end if;
        end if;
    end loop;
    return rate;
end $$;
