-- The rows that a call's requests would create.
create or replace function {schema}.requested(call jsonb, times timestamptz[], now timestamptz)
returns setof {schema}.jobs language sql stable as $$
    select
        (request ->> 0)::uuid, call ->> 'handler', request ->> 1, call ->> 'kind',
        (request -> 2)::integer, request ->> 3, times[(request -> 4)::integer + 1],
        times[(request -> 4)::integer + 1], now, call ->> 'cron', call ->> 'timezone',
        (call -> 'declared')::boolean, now, 0, 0, 0, 0, null::text, null::timestamptz, null::bigint,
        null::timestamptz, null::timestamptz, false, null::text, null::uuid, null::timestamptz,
        null::text
    from jsonb_array_elements(call -> 'requests') as request
$$;

-- Replies with the rows that were there already. Every other request was inserted.
create or replace function {schema}.submit(call jsonb) returns setof {schema}.reply
language plpgsql {settings} as $$
declare
    now timestamptz := {schema}.begin_write(call, '8s');
    name text := call ->> 'handler';
    pairs jsonb := call -> 'times';  -- Each is a delay or an instant.
    times timestamptz[];
    replacing boolean := call -> 'replace';
    max_wait interval := call ->> 'max_wait';
    -- In the caller's transaction even a duplicate takes the row's lock, which is what keeps
    -- the job from running before the caller's data commits.
    joined boolean := call -> 'joined';
    raced boolean := false;
begin
    for i in 0 .. jsonb_array_length(pairs) - 1 loop
        times[i + 1] :=
            coalesce(now + (pairs -> i ->> 0)::interval, (pairs -> i ->> 1)::timestamptz);
    end loop;
    return next ('now'::text, now, null::text, null::{schema}.jobs);
    if call ->> 'counted_from' is not null
        and (now < (call ->> 'counted_from')::timestamptz or now >= times[1]) then
        return;  -- The caller's clock is off. It will count the tick again from ours.
    end if;
    if not joined and not exists (
        select from jsonb_array_elements(call -> 'requests') as request, lateral (
            select from {schema}.jobs as j where j.key = request ->> 1 and j.handler = name offset 0
        ) as taken
    ) then
        -- New keys go in much faster with no conflict clause. This starts a subtransaction,
        -- which a caller's long transaction should not be made to collect.
        begin
            insert into {schema}.jobs
            select * from {schema}.requested(call, times, now) order by key;
            return;
        exception when unique_violation then
            raced := true;  -- A concurrent call took one of them, and the insert was undone.
        end;
    end if;
    return query
    with seen as materialized (
        -- A call that changes nothing is answered from here, so a busy key is not always locked.
        select new, old,
            (old).kind <> (new).kind as clashes,
            case when joined or (old).id is null then true
                else {schema}.merge(old, new, replacing, max_wait) is distinct from old
            end as writes
        from (
            select new, (
                select j from {schema}.jobs as j where j.key = new.key and j.handler = new.handler
            ) as old
            from {schema}.requested(call, times, now) as new offset 0
        ) as pairs
    ), written as (
        -- One ordered pass takes every lock, so two calls cannot deadlock. The update has no
        -- condition, because it must return the row even if a race left nothing to change.
        insert into {schema}.jobs as j
        select (new).* from seen
        where writes and not exists (select from seen where clashes)
        order by (new).key
        on conflict (key, handler) do update set (
            priority, payload, scheduled_for, due_at, cron, timezone, declared, window_at, cycle,
            attempt, interruptions, stalls, last_error, started_at, again_at, cancelled,
            ran_payload, changed_by
        ) = (
            select priority, payload, scheduled_for, due_at, cron, timezone, declared, window_at,
                cycle, attempt, interruptions, stalls, last_error, started_at, again_at, cancelled,
                ran_payload, changed_by
            from {schema}.merge(j, excluded, replacing, max_wait)
        )
        -- Only the update leaves a lock on the row that it writes.
        returning j as job, j.xmax <> 0 as existed
    )
    select case when raced or surprised then 'raced' else 'existing' end,
        null::timestamptz, null::text, job
    from (
        select job, (job).id not in (select (old).id from seen where (old).id is not null)
        from written where existed
        union all
        select old, false from seen where clashes or not writes
    ) as there(job, surprised);
end $$;
