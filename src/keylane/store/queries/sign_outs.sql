-- name: sign_out
with forgotten as (delete from sign_outs where expires_at < now_us() - 86400000000)
insert into sign_outs values (%(sign_in)s, %(expires_at)s) on conflict do nothing;

-- name: is_signed_out
select exists (select from sign_outs where sign_in = %(sign_in)s);
