-- The commits whose deleted rows no scrub has dealt with. Format 2 kept no such list, so one stands for all of its.
CREATE TABLE erasures (commit_id xid8 PRIMARY KEY);
INSERT INTO erasures VALUES (pg_current_xact_id());
