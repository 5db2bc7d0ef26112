-- Notes a job's own wake, and replies with the row as it is now.
create or replace function {schema}.record_wake(call jsonb) returns setof {schema}.reply
language plpgsql {settings} as $$
declare
    now timestamptz := {schema}.begin_write(call, '2s');
    seen jsonb := call -> 'seen';
    job {schema}.jobs;
begin
    select * into job from {schema}.jobs where id = (seen ->> 0)::uuid for update;
    if found and (
        (call -> 'force')::boolean
        or (job.cycle, job.window_at, job.started_at, job.wake_ref) is not distinct from
        ((seen -> 1)::integer, (seen ->> 2)::timestamptz, (seen ->> 3)::timestamptz, seen ->> 4)
    ) then
        update {schema}.jobs set wake_at = (call ->> 'at')::timestamptz, wake_ref = call ->> 'ref'
        where id = job.id returning * into job;
    end if;
    return next ('now'::text, now, null::text, job);
end $$;

-- Updates a queue's wakes, and replies with the next one.
create or replace function {schema}.shared_wakes(call jsonb) returns setof {schema}.reply
language plpgsql as $$
declare
    now timestamptz := {schema}.clock(call);
    name text := call ->> 'queue';
    -- A transaction that counts on the wakes shares this lock until it ends. A poll cannot see
    -- that transaction's jobs yet, but it can see the lock, and then it keeps the chain going.
    flag bigint := hashtextextended('{schema} ' || name, 0);
    uncommitted boolean := true;
begin
    if (call -> 'joined')::boolean then
        perform pg_advisory_xact_lock_shared(flag);
    else
        delete from {schema}.wakes where ctid = any(array(
            select ctid from {schema}.wakes
            where wake_at <= now or (queue = name and wake_at in (
                select jsonb_array_elements_text(call -> 'spent')::timestamptz
            ))
            for update skip locked
        ));
        if call ->> 'add' is not null then
            insert into {schema}.wakes values (name, (call ->> 'add')::timestamptz);
        end if;
        uncommitted := not pg_try_advisory_xact_lock(flag);
    end if;
    return next ('now'::text, now, uncommitted::text, null::{schema}.jobs);
    return query select 'next', min(wake_at), null::text, null::{schema}.jobs
    from {schema}.wakes where queue = name and wake_at > now;
end $$;
