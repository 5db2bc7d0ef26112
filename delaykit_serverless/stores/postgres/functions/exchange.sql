-- Settles one run. Replies with the answer, and the job if it is still active.
create or replace function {schema}.settle(settlement jsonb, now timestamptz)
returns {schema}.reply language plpgsql as $$
declare
    job_id uuid := settlement ->> 'id';
    claim bigint := settlement ->> 'token';
    run text := claim || ' ' || job_id;
    old {schema}.jobs;
    job {schema}.jobs;
    resolved record;
begin
    -- Lock first: a call may have changed the row since the run began. Never wait for the lock,
    -- since we hold others.
    select * into old from {schema}.jobs
    where id = job_id and token = claim for update skip locked;
    if not found then
        select * into job from {schema}.jobs where id = job_id;
        if job.token = claim then
            return ('busy'::text, null::timestamptz, run, null::{schema}.jobs);
        end if;
        -- If this claim did record its result, the reply went missing and is owed again.
        perform from {schema}.history where id = job_id and token = claim;
        if found then
            return ('applied'::text, null::timestamptz, run, job);
        end if;
        return ('lost'::text, null::timestamptz, run, null::{schema}.jobs);
    end if;

    resolved := {schema}.resolve(old, settlement);
    job := resolved.job;
    if resolved.recorded is not null then
        perform {schema}.record(
            old, resolved.recorded, settlement ->> 'error', settlement ->> 'reason', now
        );
    end if;
    if job.id is null then
        delete from {schema}.jobs where id = job_id;
    else
        update {schema}.jobs set
            scheduled_for = job.scheduled_for, due_at = job.due_at, cycle = job.cycle,
            attempt = job.attempt, interruptions = job.interruptions, stalls = job.stalls,
            last_error = job.last_error, started_at = job.started_at, token = job.token,
            lease_until = job.lease_until, again_at = job.again_at, ran_payload = job.ran_payload
        where id = job_id;
    end if;
    return (resolved.answer, null::timestamptz, run, job);
end $$;

-- Moves completed jobs that are owed nothing to history, all at once. Returns the positions of
-- those that it could not move, which `settle` must look at.
create or replace function {schema}.finish(ids uuid[], tokens bigint[], now timestamptz)
returns bigint[] language plpgsql as $$
declare
    places tid[];
    others bigint[];
begin
    select array_agg(held.ctid), array_agg(run.position) filter (where held.ctid is null)
    into places, others
    from unnest(ids, tokens) with ordinality as run(id, token, position)
    left join lateral (
        select j.ctid from {schema}.jobs as j
        where j.id = run.id and j.token = run.token and j.again_at is null
        for update skip locked
    ) as held on true;

    with gone as (delete from {schema}.jobs where ctid = any(places) returning *)
    insert into {schema}.history
    select id, cycle, handler, key, kind, priority, coalesce(ran_payload, payload), cron, timezone,
        scheduled_for, due_at, created_at, started_at, attempt, null, 'completed', null, now, token
    from gone;
    return coalesce(others, '{}');
end $$;

-- Settles runs, then claims jobs. A completed job that simply ended gets no reply.
create or replace function {schema}.exchange(call jsonb) returns setof {schema}.reply
language plpgsql {settings} as $$
declare
    now timestamptz := {schema}.begin_write(call, '0');  -- It waits for no job's lock.
    ids uuid[] := call ->> 'completed_ids';
    tokens bigint[] := call ->> 'completed_tokens';
    leases jsonb := call -> 'leases';
    wanted integer := call -> 'limit';
    claim bigint := call -> 'token';
    position bigint;
    settlement jsonb;
    places tid[] := '{}';
begin
    return next ('now'::text, now, null::text, null::{schema}.jobs);
    if cardinality(ids) > 0 then
        foreach position in array {schema}.finish(ids, tokens, now) loop
            return next {schema}.settle(jsonb_build_object(
                'id', ids[position], 'token', tokens[position], 'verdict', 'completed'
            ), now);
        end loop;
    end if;
    for position in 0 .. jsonb_array_length(call -> 'settlements') - 1 loop
        return next {schema}.settle(call -> 'settlements' -> position, now);
    end loop;

    if wanted > 0 and call ? 'repeat' then
        -- The first try may have claimed jobs that the runner never heard of.
        update {schema}.jobs set token = null, lease_until = null where ctid = any(array(
            select held.ctid from {schema}.lanes(array(select jsonb_object_keys(leases))) as lane,
            lateral (
                select j.ctid from {schema}.jobs as j
                where j.handler = lane.handler and j.priority = lane.priority
                    and j.due_at <= now and j.token = claim
                    and j.again_at is null and not j.cancelled
                for update skip locked
            ) as held
        ));
    end if;
    if wanted > 0 and call ->> 'only' is not null then
        places := array(
            select ctid from {schema}.jobs
            where id = (call ->> 'only')::uuid and leases ? handler
                and greatest(due_at, lease_until) <= now
            for update skip locked
        );
    elsif wanted > 0 then
        places := {schema}.pick(
            array(select jsonb_object_keys(leases)), wanted,
            now - (call ->> 'overdue')::interval, now
        );
    end if;
    if cardinality(places) > 0 then
        return query
        update {schema}.jobs as j set
            token = claim,
            lease_until = now + make_interval(secs => (leases -> j.handler)::float8),
            started_at = now,
            interruptions = j.interruptions + (j.token is not null)::integer,
            stalls = j.stalls + (j.token is not null)::integer,
            wake_at = null,
            wake_ref = null
        where j.ctid = any(places)
        -- The subquery sees the row as it was before this statement.
        returning case when j.stalls > 0 and (
            select old.token is not null from {schema}.jobs as old where old.id = j.id
        ) then 'stalled' else 'claimed' end, null::timestamptz, null::text, j;
    end if;
    if wanted = 0 or cardinality(places) < wanted then
        return next ('next'::text, {schema}.next_due(
            array(select jsonb_array_elements_text(call -> 'handlers')), now
        ), null::text, null::{schema}.jobs);
    end if;
end $$;
