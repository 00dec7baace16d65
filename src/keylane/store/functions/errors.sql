-- Reading the errors of ended runs.

-- The JSON operators refuse a NUL.
create or replace function without_nul(document text) returns json language sql immutable as $$
    select replace(document, '\u0000', '\u0020')::json
$$;

create or replace function error_text(error text) returns text language sql immutable as $$
    select case when strpos(error, '\') > 0 then without_nul(error) #>> '{}'
        else btrim(error, '"') end
$$;

-- What errors have in common that differ only in quoted values, ids and numbers: each is a `*`.
create or replace function cause_of(error text) returns text language plpgsql immutable as $$
declare
    cause text := left(error_text(error), 2000);
    tool text := coalesce(substring(cause from '^\w+\.\w+ failed: '), '');
begin
    cause := substr(cause, length(tool) + 1);
    cause := regexp_replace(cause, $re$\Y"(?:[^"\\]|\\.)*(?:"|\\?$)$re$
        || $re$|(?:\Y|\mb)'(?:[^'\\]|\\.|'\w)*(?:'|\\?$)|`[^`]*`|“[^”]*”|‘[^’]*’$re$, '*', 'g');
    -- A word with a digit, an address, or an id such as cus_NffrFeUf. Not the type of an exception.
    cause := regexp_replace(cause, '-?\m(?!\w*(?:Error|Exception)\M)'
        || '(?:[\w-]*\d[\w-]*|[\w.+-]+@[\w.-]*\w|[a-z]+_[a-z]*[A-Z]\w*)', '*', 'g');
    cause := regexp_replace(cause, '\*(?:(?:[.:+/]|, ?)?\*)+', '*', 'g');
    cause := regexp_replace(cause, '[\s\x01-\x1f]+', ' ', 'g');
    return coalesce(nullif(btrim(left(tool || cause, 300)), ''), 'no error was recorded');
end $$;
