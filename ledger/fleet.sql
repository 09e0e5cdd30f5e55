-- The tables of a fleet. All hosts share fleet, and the keys of all_consumptions and all_revocations;
-- every other row is one host's own. The views show a host its rows as the tables of SQLite.
CREATE SCHEMA IF NOT EXISTS talos;

CREATE FUNCTION me() RETURNS bigint LANGUAGE sql STABLE AS $$ SELECT current_setting('talos.host')::bigint $$;
CREATE FUNCTION talos.now() RETURNS bigint LANGUAGE sql AS $$ SELECT floor(date_part('epoch', clock_timestamp()) * 1000)::bigint $$;

-- One row, which only revocations and recoveries write. Each gives it a new, random version.
CREATE TABLE fleet(format bigint PRIMARY KEY, version bigint NOT NULL, lineage text NOT NULL, audience text NOT NULL,
  salt text NOT NULL, floor bigint NOT NULL, lost text NOT NULL);
CREATE TABLE hosts(host bigint PRIMARY KEY, name text NOT NULL, note bytea NOT NULL DEFAULT '',
  size bigint NOT NULL, clock bigint NOT NULL, head bytea NOT NULL) WITH (fillfactor = 10, toast_tuple_target = 8160);
CREATE TABLE all_leaves(host bigint DEFAULT me(), leaf bigint, data bytea, PRIMARY KEY(host, leaf));
CREATE TABLE all_consumptions(host bigint DEFAULT me(), id bytea PRIMARY KEY, leaf bigint, verdict bigint) WITH (fillfactor = 90);
CREATE TABLE all_unfinished(host bigint DEFAULT me(), leaf bigint, id bytea, draft bytea, PRIMARY KEY(host, leaf)) WITH (toast_tuple_target = 8160);
CREATE TABLE all_bundles(host bigint DEFAULT me(), leaf bigint, proof bytea, dsse bytea, PRIMARY KEY(host, leaf)) WITH (toast_tuple_target = 8160);
CREATE TABLE all_revocations(host bigint DEFAULT me(), subject text COLLATE "C" PRIMARY KEY, leaf bigint);
CREATE TABLE all_mentions(host bigint DEFAULT me(), layer text COLLATE "C", leaf bigint, PRIMARY KEY(host, layer, leaf));
CREATE TABLE all_stacks(host bigint DEFAULT me(), ref text COLLATE "C", height bigint, layer text, hash text, leaf bigint, PRIMARY KEY(host, ref, height));
CREATE INDEX ON all_mentions(layer);
CREATE INDEX ON all_stacks(host, ref) WHERE height = 1;

CREATE VIEW head AS SELECT size, clock, head FROM hosts WHERE host = me();
CREATE VIEW leaves AS SELECT leaf, data FROM all_leaves WHERE host = me();
CREATE VIEW consumptions AS SELECT id, leaf, verdict FROM all_consumptions WHERE host = me();
CREATE VIEW unfinished AS SELECT leaf, id, draft FROM all_unfinished WHERE host = me();
CREATE VIEW bundles AS SELECT leaf, proof, dsse FROM all_bundles WHERE host = me();
CREATE VIEW revocations AS SELECT subject, leaf FROM all_revocations WHERE host = me() AND leaf >= 0;
CREATE VIEW mentions AS SELECT layer, leaf FROM all_mentions WHERE host = me();
CREATE VIEW stacks AS SELECT ref, height, layer, hash, leaf FROM all_stacks WHERE host = me();

-- Why a commit would not be made or not be durable; empty if it would.
CREATE FUNCTION fault() RETURNS text LANGUAGE sql STABLE AS $$ SELECT CASE
  WHEN current_setting('transaction_read_only') = 'on' THEN 'it is read-only'
  WHEN current_setting('synchronous_commit') = 'off' THEN 'synchronous_commit is off'
  WHEN current_setting('synchronous_commit') = 'local' AND current_setting('synchronous_standby_names') <> ''
    THEN 'synchronous_commit is local, which skips the synchronous standby'
  WHEN current_setting('fsync') = 'off' THEN 'fsync is off'
  WHEN current_setting('full_page_writes') = 'off' THEN 'full_page_writes is off'
  ELSE '' END $$;
CREATE VIEW unlogged AS SELECT relname FROM pg_class WHERE relpersistence <> 'p' AND oid = ANY('{fleet, hosts, all_leaves,
  all_consumptions, all_unfinished, all_bundles, all_revocations, all_mentions, all_stacks}'::regclass[]);

-- Consumptions share this lock, and whatever writes fleet takes it alone.
CREATE FUNCTION hold(alone boolean) RETURNS void LANGUAGE sql AS $$ SELECT CASE
  WHEN alone THEN pg_advisory_xact_lock(1952541807, 1) ELSE pg_advisory_xact_lock_shared(1952541807, 1) END $$;

-- Ends the sessions that hold the lock and wait for their host.
CREATE FUNCTION evict() RETURNS bigint LANGUAGE sql AS $$
  SELECT count(pg_terminate_backend(pid)) FROM pg_locks JOIN pg_stat_activity USING (pid)
  WHERE locktype = 'advisory' AND classid = 1952541807 AND granted AND datname = current_database()
    AND wait_event = 'ClientRead' AND xact_start < clock_timestamp() - interval '400 ms' $$;

-- Begins each commit, and fails it unless all that the host took for granted is so. The keys go in
-- before any row is updated, and in one order, so that no two hosts deadlock.
CREATE FUNCTION enter(alone boolean, seen bigint, earliest bigint, latest bigint, unrevoked text[],
  old_head bytea, new_head bytea, new_size bigint, new_clock bigint, ids bytea[], indexes bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  held text := hold(alone);
BEGIN
  UPDATE hosts SET head = new_head, size = new_size, clock = new_clock
  WHERE host = me() AND head = old_head AND (SELECT version FROM fleet) = seen AND fault() = '' AND NOT EXISTS (SELECT FROM unlogged)
    AND NOT EXISTS (SELECT FROM all_revocations WHERE subject = ANY(unrevoked));
  IF NOT found OR talos.now() NOT BETWEEN earliest AND latest THEN
    RAISE serialization_failure USING MESSAGE = 'talos: the ledger has moved on, so the host looks again';
  END IF;
  FOR i IN 1 .. cardinality(ids) LOOP
    INSERT INTO all_consumptions(id, leaf, verdict) VALUES(ids[i], indexes[i], -1);
  END LOOP;
END $$;

CREATE FUNCTION finish(run bytea, consumed bigint, closing bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  DELETE FROM unfinished WHERE leaf = consumed AND id = run;
  IF NOT found THEN
    RAISE serialization_failure USING MESSAGE = 'talos: the run is not open';
  END IF;
  UPDATE consumptions SET verdict = closing WHERE id = run;
END $$;

CREATE FUNCTION unconsumed(ids bytea[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  IF EXISTS (SELECT FROM all_consumptions WHERE id = ANY(ids) AND host <> me()) THEN
    RAISE serialization_failure USING MESSAGE = 'talos: another host came first';
  END IF;
END $$;
