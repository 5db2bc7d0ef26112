-- What every call starts with.

create or replace function {schema}.clock(call jsonb) returns timestamptz
language sql stable as $$
    select coalesce((call ->> 'now')::timestamptz, statement_timestamp())
$$;

-- Not in a caller's transaction, where the setting would replace theirs until it ends.
create or replace function {schema}.limit_lock_wait(call jsonb, longest text) returns text
language sql as $$
    select case when not (call -> 'joined')::boolean
        then set_config('lock_timeout', longest, true) end
$$;
