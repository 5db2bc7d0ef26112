create or replace function {schema}.record(
    job {schema}.jobs, status text, error text, reason text, now timestamptz
) returns void language plpgsql as $$
begin
    insert into {schema}.history values (
        job.id, job.cycle, job.handler, job.key, job.kind, job.priority,
        coalesce(job.ran_payload, job.payload), job.cron, job.timezone, job.scheduled_for,
        job.due_at, job.created_at, job.started_at, job.attempt,
        case when status <> 'completed' then coalesce(error, job.last_error) end,
        status, case when status = 'failed' then reason end, now, job.token
    );
end $$;

-- Replies with the row as it was.
create or replace function {schema}.cancel(call jsonb) returns setof {schema}.reply
language plpgsql {settings} as $$
declare
    now timestamptz := {schema}.begin_write(call, '8s');
    job {schema}.jobs;
begin
    if call ? 'repeat' then
        -- An earlier try may have cancelled the job, and lost its reply.
        select was.* into job
        from {schema}.history as h, jsonb_populate_record(job, to_jsonb(h) - 'token') as was
        where h.status <> 'failed' and h.finished_at > now - interval '30 seconds'
            and h.token = (call -> 'call_id')::bigint;
        if found then
            return next ('now'::text, now, null::text, job);
            return;
        end if;
    end if;
    if call ? 'id' then
        select * into job from {schema}.jobs where id = (call ->> 'id')::uuid for update;
    else
        select * into job from {schema}.jobs
        where key = call ->> 'key' and handler = call ->> 'handler' for update;
    end if;
    if job.token is not null then
        update {schema}.jobs set cancelled = true, again_at = null where id = job.id;
    elsif job.id is not null then
        delete from {schema}.jobs where id = job.id;
        job.token := call -> 'call_id';
        perform {schema}.record(job, 'cancelled', null, null, now);
        job.token := null;
    end if;
    return next ('now'::text, now, null::text, job);
end $$;
