-- Probes of the due index that skip from one handler or priority to the next. Their cost does
-- not depend on how many jobs are waiting for later, or for a handler that is not asked about.

create or replace function {schema}.handler_names() returns setof text
language sql stable as $$
    with recursive found(name) as (
        select '' collate "C"
        union all
        select next.handler from found, lateral (
            select handler from {schema}.jobs
            where handler > found.name and priority is not null
            order by handler limit 1
        ) as next
    )
    select name from found where name <> ''
$$;

create or replace function {schema}.lanes(handlers text[])
returns setof {schema}.lane language sql stable as $$
    with recursive found(handler, priority, head) as (
        select unnest(handlers) collate "C", 2147483647, null::timestamptz
        union all
        select found.handler, next.priority, next.due_at from found, lateral (
            select j.priority, j.due_at from {schema}.jobs as j
            where j.handler = found.handler and j.priority < found.priority
            order by j.priority desc, j.due_at limit 1
        ) as next
    )
    select * from found where head is not null
$$;

-- When a job of these handlers can next be claimed. It is in the past if one can be now.
create or replace function {schema}.next_due(handlers text[], now timestamptz) returns timestamptz
language plpgsql stable as $$
begin
    return (
        select min(least(free.due_at, (
            -- Every row before the first free one is leased.
            select min(greatest(j.due_at, j.lease_until)) from {schema}.jobs as j
            where j.handler = lane.handler and j.priority = lane.priority
                and j.due_at >= lane.head and j.due_at < coalesce(free.due_at, 'infinity')
        )))
        from {schema}.lanes(handlers) as lane left join lateral (
            select j.due_at from {schema}.jobs as j
            where j.handler = lane.handler and j.priority = lane.priority
                and j.due_at >= lane.head and coalesce(j.lease_until <= now, true)
            order by j.due_at limit 1
        ) as free on true
    );
end $$;

create or replace function {schema}.backlog(call jsonb) returns setof {schema}.reply
language plpgsql stable {settings} as $$
declare
    now timestamptz := {schema}.clock(call);
    names text[] := array(select {schema}.handler_names());
begin
    return next ('now'::text, now, null::text, null::{schema}.jobs);
    return query
    select 'due', min(due.oldest), coalesce(sum(due.jobs), 0)::text, null::{schema}.jobs
    from {schema}.lanes(names) as lane, lateral (
        select count(*) as jobs, min(j.due_at) as oldest from {schema}.jobs as j
        where j.handler = lane.handler and j.priority = lane.priority
            and j.due_at <= now and coalesce(j.lease_until <= now, true)
    ) as due;
end $$;
