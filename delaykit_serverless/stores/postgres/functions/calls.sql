-- What every call starts with.

create or replace function {schema}.clock(call jsonb) returns timestamptz
language sql stable as $$
    select coalesce((call ->> 'now')::timestamptz, statement_timestamp())
$$;

-- Begins a call that writes, and returns the time.
--
-- A call is sent again if its connection drops, and the earlier try may still be on its way. Were
-- it to land after the call had returned, it would undo whatever the caller did next. So the tries
-- of a call take turns, and each repeat leaves a note that voids those before it.
create or replace function {schema}.begin_write(call jsonb, longest_wait text) returns timestamptz
language plpgsql as $$
declare
    now timestamptz := {schema}.clock(call);
    call_id bigint := call -> 'call_id';
    this_try integer := coalesce((call -> 'repeat')::integer, 0);
    ignored text;  -- Assigning to it is quicker than `perform`.
begin
    if (call -> 'joined')::boolean then
        return now;  -- It is never sent again, and the transaction's settings are the caller's.
    end if;
    ignored := set_config('lock_timeout', longest_wait, true);
    ignored := pg_advisory_xact_lock(call_id);
    if exists (select from {schema}.repeats where id = call_id and try > this_try) then
        raise exception 'This request arrived after its own repeat, and was ignored.';
    end if;
    if this_try > 0 then
        delete from {schema}.repeats where id = any(array(
            select id from {schema}.repeats where at < now - interval '1 hour'
            for update skip locked
        ));
        insert into {schema}.repeats values (call_id, this_try, now)
        on conflict (id) do update set try = this_try;
    end if;
    return now;
end $$;
