-- schema.py fills in the functions' settings and the schema's name. The names of parameters and variables begin with _.
-- A migration runs this script again. It drops no function, since older processes may still be calling it.

-- Leases.

CREATE OR REPLACE FUNCTION let_go(_node text, _keys bytea[]) RETURNS void WITH SETTINGS AS $$
BEGIN
    -- IS NOT DISTINCT FROM cannot use an index, so the rows are found by their keys.
    DELETE FROM logs WHERE key = ANY (_keys) AND holder IS NOT DISTINCT FROM _node
        AND (SELECT min(place) FROM blocks WHERE log = logs.number) IS NULL;
    UPDATE logs SET holder = NULL, wake = due WHERE key = ANY (_keys) AND holder IS NOT DISTINCT FROM _node;
END $$;

-- Once the fence is gone, no commit of this node can follow.
CREATE OR REPLACE FUNCTION retire(_node text) RETURNS void WITH SETTINGS AS $$
BEGIN
    DELETE FROM nodes WHERE name = _node;
    DELETE FROM fences WHERE node = _node;
    PERFORM let_go(_node, ARRAY(SELECT key FROM logs WHERE holder = _node));
    DELETE FROM mail WHERE ctid = ANY (ARRAY(SELECT ctid FROM mail WHERE node = _node FOR UPDATE SKIP LOCKED));
END $$;

-- Renews a lease, and retires the nodes whose leases have run out. False if this node was retired itself.
CREATE OR REPLACE FUNCTION beat(_node text, _seconds float8, _is_new boolean, _channel text, _former text[])
RETURNS boolean WITH SETTINGS AS $$
DECLARE
    _lease interval := make_interval(secs => _seconds);
    _since timestamptz;
BEGIN
    -- A client that stops within a message leaves its statement uncommitted, with its locks, and no time-out ends that.
    PERFORM pg_terminate_backend(pid) FROM pg_stat_get_activity(NULL)
        WHERE backend_xid IS NOT NULL AND wait_event IN ('ClientRead', 'ClientWrite') AND query_start < now() - _lease
        AND state = 'active'
        AND starts_with(replace(query, '* FROM ', ''), 'SELECT "' || current_schema || '".')
        AND usesysid = (SELECT oid FROM pg_roles WHERE rolname = current_user)
        AND datid = (SELECT oid FROM pg_database WHERE datname = current_database());
    IF _is_new THEN
        INSERT INTO nodes
            VALUES (_node, _channel, _lease, now(), CASE WHEN _former = '{}' THEN '-infinity' ELSE now() END)
            ON CONFLICT DO NOTHING;
        IF FOUND THEN
            INSERT INTO fences VALUES (_node, 0, 0);
        END IF;
    END IF;
    -- Silence counts against a node only while the server was up, and this node could reach it.
    UPDATE nodes SET seen = clock_timestamp(),
        steady_since = CASE WHEN now() - seen > least(lease / 2, '2.5 s') THEN now() ELSE steady_since END
        WHERE name = _node RETURNING steady_since INTO _since;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    INSERT INTO awake VALUES (pg_postmaster_start_time(), now()) ON CONFLICT DO NOTHING;
    _since := greatest(_since, (SELECT since FROM awake WHERE started = pg_postmaster_start_time()));
    PERFORM retire(name) FROM (
        SELECT name FROM nodes JOIN fences ON node = name
        WHERE name <> _node AND (name = ANY (_former) OR greatest(seen, _since) + lease < now())
        FOR UPDATE SKIP LOCKED
    ) AS dead;
    RETURN true;
END $$;

-- The group commit. It gives a claim for each of `_begun` and then of `_claimed`, or null if the node is fenced off.
-- Sent a second time, it stores nothing more and gives the same claims.
-- `_begun` are claims on runs that must not exist yet. Each is among the `_described`, if only with nulls.
-- In `_blocks`, the log -1 stands for the first of them, and so on.
-- Every step waits for this function, and each setting costs the server time. So it has only those that it needs.
CREATE OR REPLACE FUNCTION store_group(
    _node text, _number bigint, _begun bytea[], _claimed wanted_log[], _emptied bytea[], _blocks blocks[],
    _described listing[], _released bytea[]
) RETURNS claim[] LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off AS $$
DECLARE
    _is_new boolean;
    _keys bytea[] := _begun;
    _claims OWN_SCHEMA.claim[] := '{}';
BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;
    END IF;
    UPDATE OWN_SCHEMA.fences SET number = _number, hundreds = _number / 100
        WHERE node = _node AND hundreds = (_number - 1) / 100 AND number = _number - 1;
    _is_new := FOUND;
    IF NOT _is_new THEN
        -- The first try may not have reached a standby. Only a commit that writes waits for that.
        UPDATE OWN_SCHEMA.fences SET number = _number
            WHERE node = _node AND hundreds = _number / 100 AND number = _number;
        IF NOT FOUND THEN
            RETURN NULL;
        END IF;
    END IF;
    IF _claimed IS NOT NULL THEN
        _keys := _keys || ARRAY(SELECT key FROM unnest(_claimed));
        -- Only claims wait for other nodes. They come first and in order, which keeps deadlocks away.
        INSERT INTO OWN_SCHEMA.logs (key, shelf, inner_id, holder)
            SELECT *, _node FROM unnest(_claimed) AS new
            WHERE _is_new AND (SELECT holder FROM OWN_SCHEMA.logs WHERE key = new.key) IS NULL ORDER BY key
            ON CONFLICT (key) DO UPDATE SET holder = _node, wake = NULL WHERE logs.holder IS NULL;
    END IF;
    IF _is_new AND _described IS NOT NULL THEN
        -- Only a begun run's row is new. An UPDATE would be a join, for which a plan may read the whole table.
        INSERT INTO OWN_SCHEMA.logs
            (key, status, actor, conversation, principal, created, updated, due, spent, entry, holder, wake, shelf)
        SELECT key, status, actor, conversation, principal, created, updated, due, spent, entry,
            CASE WHEN NOT is_last THEN _node END, CASE WHEN is_last THEN due END, 'run'
        FROM unnest(_described)
        ON CONFLICT (key) DO UPDATE SET status = excluded.status, actor = excluded.actor,
            conversation = excluded.conversation, principal = excluded.principal, created = excluded.created,
            updated = excluded.updated, due = excluded.due, spent = excluded.spent, entry = excluded.entry,
            holder = excluded.holder, wake = excluded.wake WHERE logs.holder = _node;
    END IF;
    IF _keys IS NOT NULL THEN
        _claims := ARRAY(
            SELECT (
                SELECT (
                    holder, number, edition,
                    (SELECT coalesce(max(place) + 1, 0) FROM OWN_SCHEMA.blocks WHERE log = number)
                )::OWN_SCHEMA.claim FROM OWN_SCHEMA.logs WHERE key = sought
            ) FROM unnest(_keys) AS sought
        );
    END IF;
    IF NOT _is_new THEN
        RETURN _claims;
    END IF;
    IF _emptied IS NOT NULL THEN
        PERFORM OWN_SCHEMA.empty(_emptied);
    END IF;
    INSERT INTO OWN_SCHEMA.blocks
        SELECT CASE WHEN log < 0 THEN _claims[-log].number ELSE log END, place, data FROM unnest(_blocks)
        WHERE log > 0 OR _claims[-log].holder = _node;
    IF _released IS NOT NULL THEN
        PERFORM OWN_SCHEMA.let_go(_node, _released);
    END IF;
    RETURN _claims;
END $$;

CREATE OR REPLACE FUNCTION empty(_keys bytea[]) RETURNS void WITH SETTINGS AS $$
BEGIN
    WITH emptied AS (UPDATE logs SET edition = edition + 1 WHERE key = ANY (_keys) RETURNING number)
        DELETE FROM blocks WHERE log = ANY (ARRAY(SELECT number FROM emptied));
    INSERT INTO erasures VALUES (pg_current_xact_id());
END $$;

-- Reading. OFFSET 0 makes a subquery run once for each outer row, through its index.

CREATE OR REPLACE FUNCTION read(_key bytea, _from integer)
RETURNS TABLE (_place integer, _data bytea) WITH SETTINGS AS $$
BEGIN
    RETURN QUERY SELECT place, data FROM blocks
        WHERE log = (SELECT number FROM logs WHERE key = _key) AND place >= _from ORDER BY place;
END $$;

CREATE OR REPLACE FUNCTION look(_keys bytea[]) RETURNS TABLE (_holder text, _entry bytea) WITH SETTINGS AS $$
BEGIN
    RETURN QUERY SELECT holder, entry FROM unnest(_keys) WITH ORDINALITY AS wanted (sought, place),
        LATERAL (SELECT holder, entry FROM logs WHERE key = sought OFFSET 0) AS found ORDER BY place;
END $$;

-- A null stands for no filter.
CREATE OR REPLACE FUNCTION find(
    _shelf text, _statuses text[], _conversation bytea, _principal bytea, _created_by float8, _updated_by float8,
    _limit bigint
) RETURNS SETOF bytea WITH SETTINGS AS $$
BEGIN
    IF _conversation IS NOT NULL THEN
        RETURN QUERY SELECT entry FROM logs WHERE conversation = _conversation AND shelf = _shelf
            AND (_statuses IS NULL OR status = ANY (_statuses)) AND (_principal IS NULL OR principal = _principal)
            AND created <= _created_by AND updated <= _updated_by ORDER BY created DESC, number DESC LIMIT _limit;
        RETURN;
    END IF;
    -- The newest of each status are merged, which saves every commit two indexes.
    IF _statuses IS NULL THEN
        WITH RECURSIVE seen (name) AS (
            SELECT '' UNION ALL
            SELECT (
                SELECT status FROM logs WHERE entry IS NOT NULL AND shelf = _shelf AND status > name
                ORDER BY status LIMIT 1
            ) FROM seen WHERE name IS NOT NULL
        ) SELECT array_agg(name) INTO _statuses FROM seen;
    END IF;
    RETURN QUERY SELECT entry FROM unnest(_statuses) AS wanted, LATERAL (
        (SELECT entry, created, number FROM logs
            WHERE _principal IS NULL AND entry IS NOT NULL AND shelf = _shelf AND status = wanted
            AND created <= _created_by AND updated <= _updated_by ORDER BY created DESC, number DESC LIMIT _limit)
        UNION ALL
        (SELECT entry, created, number FROM logs WHERE principal = _principal AND shelf = _shelf AND status = wanted
            AND created <= _created_by AND updated <= _updated_by ORDER BY created DESC, number DESC LIMIT _limit)
    ) AS newest ORDER BY created DESC, number DESC LIMIT _limit;
END $$;

CREATE OR REPLACE FUNCTION spending(_principal bytea, _since float8, _without bytea[])
RETURNS SETOF float8[] WITH SETTINGS AS $$
BEGIN
    RETURN QUERY SELECT ARRAY[
        sum(spent[1]), sum(spent[2]), sum(spent[3]), sum(spent[4]), sum(spent[5]), sum(spent[6]), sum(spent[7])
    ] FROM (
        SELECT key, spent FROM logs
            WHERE _principal IS NULL AND spent IS NOT NULL AND actor IS NOT NULL AND updated >= _since
        UNION ALL
        SELECT key, spent FROM logs WHERE principal = _principal AND spent IS NOT NULL AND updated >= _since
    ) AS recent WHERE key NOT IN (SELECT unnest(_without)) HAVING count(*) > 0;
END $$;

-- No text in UTF-8 has the byte ff.
CREATE OR REPLACE FUNCTION inner_ids(_shelf text, _prefixes bytea[]) RETURNS SETOF bytea WITH SETTINGS AS $$
BEGIN
    RETURN QUERY SELECT DISTINCT inner_id FROM unnest(_prefixes) AS prefix, LATERAL (
        SELECT inner_id, shelf, number FROM logs WHERE inner_id IS NOT NULL
            AND substr(inner_id, 1, 1000) BETWEEN substr(prefix, 1, 1000) AND substr(prefix, 1, 1000) || '\xff'::bytea
        OFFSET 0
    ) AS near WHERE shelf = _shelf AND substr(inner_id, 1, length(prefix)) = prefix
        AND (SELECT min(place) FROM blocks WHERE log = number) IS NOT NULL ORDER BY inner_id;
END $$;

-- Due runs. An offer that a crash undoes is just made again, so it need not wait for the disk.

CREATE OR REPLACE FUNCTION take_due(_actors bytea[], _now float8, _limit bigint)
RETURNS SETOF bytea WITH SETTINGS AS $$
BEGIN
    SET LOCAL synchronous_commit = off;
    RETURN QUERY WITH oldest AS MATERIALIZED (
        SELECT key, wake FROM unnest(_actors) AS wanted, LATERAL (
            SELECT key, wake FROM logs WHERE actor = wanted AND wake <= _now
            ORDER BY wake LIMIT _limit FOR UPDATE SKIP LOCKED
        ) AS own ORDER BY wake LIMIT _limit
    ), offered AS (
        UPDATE logs SET wake = _now + 1 WHERE key = ANY (ARRAY(SELECT key FROM oldest))
    ) SELECT key FROM oldest ORDER BY wake;
END $$;

CREATE OR REPLACE FUNCTION postpone(_key bytea, _until float8) RETURNS void WITH SETTINGS AS $$
BEGIN
    UPDATE logs SET wake = _until WHERE key = _key AND coalesce(wake < _until, false);
END $$;

-- Mail. It sends a node's letters and takes those that wait for it. Letters to '' are for all others.

CREATE OR REPLACE FUNCTION exchange(
    _node text, _to text[], _letters bytea[], OUT _received bytea[], OUT _gone text[], OUT _is_alone boolean
) WITH SETTINGS AS $$
BEGIN
    SET LOCAL synchronous_commit = off;
    _gone := '{}';
    IF _to <> '{}' THEN
        INSERT INTO mail (node, letters) SELECT name, letters FROM unnest(_to, _letters) AS sent (addressee, letters)
            JOIN nodes ON name = addressee OR (addressee = '' AND name <> _node);
        PERFORM pg_notify(channel, '') FROM nodes
            WHERE channel IS NOT NULL AND (name = ANY (_to) OR ('' = ANY (_to) AND name <> _node));
        _gone := ARRAY(SELECT unnest(_to) EXCEPT SELECT name FROM nodes);
    END IF;
    WITH taken AS (DELETE FROM mail WHERE node = _node RETURNING number, letters)
        SELECT ARRAY(SELECT letters FROM taken ORDER BY number) INTO _received;
    _is_alone := NOT EXISTS (SELECT FROM nodes WHERE name <> _node);
END $$;

-- Erasure.

CREATE OR REPLACE FUNCTION is_scrub_owed() RETURNS boolean WITH SETTINGS AS $$
BEGIN
    RETURN EXISTS (SELECT FROM erasures);
END $$;

-- The id of a transaction that is later than all that has been deleted so far.
CREATE OR REPLACE FUNCTION mark() RETURNS text WITH SETTINGS AS $$
BEGIN
    RETURN pg_current_xact_id();
END $$;

-- A deleted row stays in its table's file, even after VACUUM, until the table is written anew. That keeps all others
-- out, so it is done only up to a size. It gives 'done', 'large' or 'busy'.
CREATE OR REPLACE FUNCTION scrub(_mark text, _most_bytes bigint) RETURNS text WITH SETTINGS
SECURITY DEFINER SET lock_timeout = '100 ms' AS $$
BEGIN
    IF pg_total_relation_size('logs') + pg_total_relation_size('blocks') > _most_bytes THEN
        TRUNCATE mail;
        DELETE FROM erasures WHERE commit_id < _mark::xid8;
        RETURN 'large';
    END IF;
    -- The new file would get every row that an older transaction may still see.
    IF pg_snapshot_xmin(pg_current_snapshot()) < _mark::xid8 OR EXISTS (
        SELECT FROM (
            SELECT backend_xmin FROM pg_stat_activity WHERE coalesce(datname = current_database(), true)
            UNION ALL SELECT xmin FROM pg_replication_slots
        ) AS readers WHERE age(backend_xmin) > age(_mark::xid8::xid)
    ) THEN
        RETURN 'busy';
    END IF;
    LOCK logs, blocks, mail;
    CLUSTER logs USING logs_pkey;
    CLUSTER blocks USING blocks_pkey;
    TRUNCATE mail;
    DELETE FROM erasures WHERE commit_id < _mark::xid8;
    RETURN 'done';
EXCEPTION WHEN lock_not_available THEN
    RETURN 'busy';
END $$;

-- Has the server delete the segments of the write-ahead log that exist now. It gives 'done', 'kept' if the server still
-- needs one, or 'barred' if the server would only rename them for reuse or the user lacks a right.
CREATE OR REPLACE FUNCTION drop_wal() RETURNS text WITH SETTINGS AS $$
DECLARE
    _segment CONSTANT text := '^[0-9A-F]{24}$';
    _last text COLLATE "C";
BEGIN
    -- This burdens the whole server, so a superuser too needs the grant, as its owner's word.
    IF current_setting('wal_recycle')::boolean OR current_setting('is_superuser')::boolean AND NOT EXISTS (
        SELECT FROM pg_auth_members
        WHERE roleid = to_regrole('pg_checkpoint') AND pg_get_userbyid(member) = current_user
    ) THEN
        RETURN 'barred';
    END IF;
    -- Those after the current one may have been kept for reuse before the setting was changed.
    _last := (SELECT max(name COLLATE "C") FROM pg_ls_waldir() WHERE name ~ _segment);
    LOOP
        UPDATE remit_format SET number = number;  -- The server does not leave an empty segment.
        EXIT WHEN pg_walfile_name(pg_switch_wal()) >= _last;
    END LOOP;
    CHECKPOINT;
    PERFORM FROM pg_ls_waldir() WHERE name ~ _segment AND name <= _last;
    RETURN CASE WHEN FOUND THEN 'kept' ELSE 'done' END;
EXCEPTION WHEN insufficient_privilege THEN
    RETURN 'barred';
END $$;
