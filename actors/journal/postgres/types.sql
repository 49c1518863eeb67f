-- What the function `store_group` takes and gives. The columns of `logs` say what the fields mean.
CREATE TYPE wanted_log AS (key bytea, shelf text, inner_id bytea);
CREATE TYPE claim AS (holder text, number bigint, edition integer, length integer);
CREATE TYPE listing AS (
    key bytea, is_last boolean, status text, actor bytea, conversation bytea, principal bytea,
    created float8, updated float8, due float8, spent float8[], entry bytea
);
