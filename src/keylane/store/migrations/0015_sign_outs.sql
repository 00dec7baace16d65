-- Browsers' sign-ins that were ended before their time. Each stays until it would have expired.
create table sign_outs (
    sign_in text collate "C" primary key,  -- the cookie, without its signature
    expires_at bigint not null
);
