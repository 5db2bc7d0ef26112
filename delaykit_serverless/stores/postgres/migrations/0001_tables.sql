-- Active jobs. `rows.Row` says what each column means.
create table {schema}.jobs (
    id uuid primary key,
    handler text collate "C" not null,
    key text collate "C" not null,
    kind text not null,
    priority integer,  -- Never null. See `jobs_due` for why that is not declared.
    payload text,
    scheduled_for timestamptz not null,
    due_at timestamptz not null,
    created_at timestamptz not null,
    cron text,
    timezone text,
    declared boolean not null default false,
    window_at timestamptz,
    cycle integer not null default 0,
    attempt integer not null default 0,
    interruptions integer not null default 0,
    stalls integer not null default 0,
    last_error text,
    started_at timestamptz,
    token bigint,
    lease_until timestamptz,
    again_at timestamptz,
    cancelled boolean not null default false,
    ran_payload text,
    changed_by uuid,
    wake_at timestamptz,
    wake_ref text,
    -- The key comes first, so that no plan can use this index to scan a handler's jobs.
    unique (key, handler)
) with (
    -- A claim changes no indexed column, so with room on the page it touches no index.
    fillfactor = 45,
    -- Finished jobs leave dead entries at the head of the due index, however big the table is.
    autovacuum_vacuum_scale_factor = 0.01,
    autovacuum_vacuum_threshold = 1000,
    vacuum_index_cleanup = on,
    vacuum_truncate = off
);

-- A lane is the jobs of one handler and priority, in due order from its head.
-- The predicate is always true: it hides this index from lookups by key, which could pick it
-- while the table looks small. From Postgres 17 on, the planner drops `is not null` from a query
-- if the column is declared so, and that query could then not use this index.
create index jobs_due on {schema}.jobs (handler, priority desc, due_at) where priority is not null;
create type {schema}.lane as (handler text collate "C", priority integer, head timestamptz);

-- Finished runs. A job that runs again, such as a schedule, has an entry for each cycle.
create table {schema}.history (
    id uuid not null,
    cycle integer not null,
    handler text collate "C" not null,
    key text collate "C" not null,
    kind text not null,
    priority integer not null,
    payload text,
    cron text,
    timezone text,
    scheduled_for timestamptz not null,
    due_at timestamptz not null,
    created_at timestamptz not null,
    started_at timestamptz,
    attempt integer not null,
    last_error text,
    status text not null,
    failure_reason text,
    finished_at timestamptz not null,
    token bigint  -- The claim that recorded it, or the call that cancelled it.
);
create index history_id on {schema}.history (id, cycle);
create index history_failed on {schema}.history (finished_at, id) where status = 'failed';
create index history_prunable on {schema}.history (finished_at) where status <> 'failed';

-- When a poll last offered each handler, and when one first found it missing since.
create table {schema}.handlers (
    name text collate "C" primary key,
    offered_at timestamptz,
    missing_at timestamptz
);

-- Queue messages that are on their way, so that jobs can share them.
create table {schema}.wakes (queue text not null, wake_at timestamptz not null);

-- Calls that were sent again within the last hour or so. See `begin_write`.
create table {schema}.repeats (
    id bigint primary key,
    try integer not null,
    at timestamptz not null
);
create index repeats_at on {schema}.repeats (at);

-- Every function that the library calls takes one JSON object and returns rows of this type,
-- so that any driver can call it and a later version can add to either side.
create type {schema}.reply as (tag text, at timestamptz, note text, job {schema}.jobs);
