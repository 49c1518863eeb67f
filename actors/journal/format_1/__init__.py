"""The migration from format 1, which release 0.1 wrote. Its journals open whole, and their waiting runs finish.

No journal is converted at once. Each part is put in today's form where it is read, and these are the only callers:

| File           | Called from                       | Does                                                     |
|----------------|-----------------------------------|----------------------------------------------------------|
| `records`      | `encoding`                        | Upgrades the records of an old block.                    |
| `origins`      | `origins`                         | Finds an old turn's run, which has its principal.        |
| `turns`        | `turns`, `journal`, `pruning`     | Fills old turns in from their runs, before those go.     |
| `sqlite_file`  | `sqlite.database`                 | Adds today's columns, with a file's first commit.        |
| `sqlite_rows`  | `sqlite.store`, `sqlite.due_rows` | Fills old rows in, and answers for those that are not.   |
| `nats_heads`   | `nats.subject`                    | Upgrades a head, and erases an old log's labels.         |
| `nats_index`   | `nats.listing`                    | Gives old logs the pointers by which listings find them. |
| `nats_tickets` | `nats.due`                        | Exchanges old tickets for new ones.                      |

A file may not import its own callers, so a store has several. `tests/test_layout.py` holds the list of callers.

Some general rules are as tolerant as they are because of format 1:

- Its entries are bare `LogEntry`s, with no principal, questions, usage or timer. Stores take such an entry from anyone,
  and `listings.completed` reads the rest from the log.
- A turn has no `goal` once its run is gone, so readers fall back on its `title`. A conversation that has only such
  turns belongs to `None`.
- It let one principal send to another's conversation, so `Eraser.principal` looks for turns in those of others.
- Its ids are hexadecimal, which `new_ids.ID_CHARACTER` matches too.
- Its claims on SQLite are locks of length 1, so those that name a node are longer.
- It took an empty reply for an answer, so an agent does not send one back where the log has its contract end there.
- Its digest of a contract covers what a role received, so that is accepted beside what was sent.
- Its digests are upgraded to tests, so a `Fingerprint` may be a function.
- Its values do not say which expression gave them, so a rerun also finds a value by its step's id.
"""
