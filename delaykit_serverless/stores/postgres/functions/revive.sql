-- Makes failed runs active again, as `transitions.revive` does. Replies with those that it moved.
create or replace function {schema}.revive(call jsonb) returns setof {schema}.reply
language plpgsql {settings} as $$
declare
    now timestamptz := {schema}.begin_write(call, '8s');
    run record;
    job {schema}.jobs;
begin
    return next ('now'::text, now, null::text, null::{schema}.jobs);
    if call ? 'repeat' then
        -- An earlier try may have moved them, and lost its reply.
        return query select 'revived', null::timestamptz, null::text, moved.j
        from jsonb_array_elements(call -> 'revivals') as revival, lateral (
            select j from {schema}.jobs as j
            where j.id = (revival ->> 0)::uuid and j.cycle = (revival ->> 1)::integer offset 0
        ) as moved;
    end if;
    for run in
        select failed.*, now + (revival ->> 2)::interval as revived_at
        from jsonb_array_elements(call -> 'revivals') with ordinality as asked(revival, position),
        lateral (
            select h.ctid as place, h.* from {schema}.history as h
            where h.id = (revival ->> 0)::uuid and h.cycle = (revival ->> 1)::integer
                and h.status || '' = 'failed'  -- Not a match for the index of failures.
            for update skip locked
        ) as failed
        order by failed.handler, failed.key, asked.position  -- The order in which `submit` locks.
    loop
        insert into {schema}.jobs as j (
            id, cycle, handler, key, kind, priority, payload, scheduled_for, due_at, created_at,
            window_at
        ) values (
            run.id, run.cycle, run.handler, run.key, replace(run.kind, 'cron', 'once'),
            run.priority, run.payload, run.scheduled_for, run.revived_at, run.created_at, now
        )
        on conflict (key, handler) do update
        set cycle = excluded.cycle, scheduled_for = excluded.scheduled_for, due_at = excluded.due_at
        where j.id = excluded.id and j.cron is not null and j.started_at is null
            and j.due_at > excluded.due_at
        returning j.* into job;
        if found then
            delete from {schema}.history where ctid = run.place;
            return next ('revived'::text, null::timestamptz, null::text, job);
        end if;
    end loop;
end $$;
