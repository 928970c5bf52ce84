"""What a statement's text says about it."""

import time
import tracemalloc

import psycopg
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pool_integrations.sql import classify as statements
from pool_integrations.sql.classify import classify
from pool_integrations.sql.effects import Effect


def kind(sql):
    found = classify(sql)
    return found.pin or ("read" if found.is_read else "write" if found.writes else "local")


KINDS = {
    "read": [
        'SELECT "item"."update" FROM "item" WHERE "name" = %s LIMIT 21',
        "/* a /* nested */ comment; SET x */ -- DELETE\n select 1;",
        "(SELECT 1) UNION (VALUES (2))",
        "WITH RECURSIVE t(n) AS (SELECT 1) TABLE t",
        "SELECT 'FOR UPDATE', $x$; SET a = $$b$x$, E'it\\'s; SET a = b', 'a\\b' AS insert",
        "SELECT a FROM t WHERE a LIKE %(a_1)s ESCAPE '\\' AND b %% 2 = 0",
        "SELECT substring(a FROM 1 FOR 2) FROM t",
    ],
    "write": [
        "INSERT INTO t (a) VALUES (%s) ON CONFLICT (a) DO UPDATE SET b = 1 RETURNING id",
        "WITH gone AS (DELETE FROM t RETURNING *) SELECT * FROM gone",
        "MERGE INTO t USING s ON true WHEN MATCHED THEN DELETE",
        "SELECT nextval ('s')",
        "EXPLAIN ANALYZE UPDATE t SET a = 1",
        "SELECT set_config('a.b', %s, true), set_config('a.c', %(c)s::text, TRUE); UPDATE t SET a = 1",
        "NOTIFY news",
    ],
    "local": [
        "SELECT * FROM t FOR UPDATE SKIP LOCKED",
        "SELECT * FROM (SELECT * FROM t FOR /**/ KEY SHARE) s",
        "SELECT pg_advisory_xact_lock(1)",
        "SELECT txid_current()",
        "SET LOCAL a = 1; SELECT 1",
        'SAVEPOINT "s1"',
        "ROLLBACK TO SAVEPOINT s1",
        "SET CONSTRAINTS ALL IMMEDIATE",
        "LOCK TABLE t",
        "SHOW search_path",
        "EXPLAIN (FORMAT JSON) SELECT 1",
        "",
    ],
    "set": [
        "SET a = 1",
        "SET local.tenant = 1",
        "SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY",
        "RESET ALL",
        "SELECT set_config('a.b', 'true', false)",
        "SELECT set_config('a.b', 'c', %s)",
        "SELECT set_config('a.b', set_config('a.c', 'd', false), true)",
        "SELECT pg_catalog.\"set_config\"/**/('a.b', 'c', false)",
        "SELECT 1 -- \r; SET a = 1",
    ],
    "statement": [
        "CREATE TEMP TABLE t ()",
        "WITH a AS (SELECT 1) SELECT * INTO TEMP t FROM a",
        "SELECT 1e5into t",
        "CALL p()",
        "DO $$ BEGIN END $$",
        "EXPLAIN ANALYZE CREATE TABLE t AS SELECT 1",
        "COMMIT PREPARED 'x'",
        "SELECT 'ambiguous\\' FROM t",
        'SELECT U&"\\0066"()',
        "/* /* /* /* deep */ */ */ */ SELECT 1",
        "SELECT 'unterminated",
    ],
}


@pytest.mark.parametrize(("expected", "sql"), [(name, sql) for name, texts in KINDS.items() for sql in texts])
def test_kinds(expected, sql):
    assert kind(sql) == expected


def test_the_cache_is_bounded_in_bytes():
    for number in range(300):
        classify(f"SELECT {number} /* {'x' * 90_000} */")
    classify("SELECT 1" + " " * 1_000_000)
    assert sum(map(len, statements.cache.statements)) < statements.CACHE_BYTES + statements.LONGEST_CACHED


@pytest.mark.timeout(30)
@pytest.mark.parametrize("piece", ["(%s, %s), ", "$a$ $b$ ", "/* ", "' ", '"', "set_config(", "as ", "e'\\", "%(", " "])
def test_a_megabyte_of_anything_is_scanned(piece):
    """A scan that is not linear would take hours."""
    assert not classify("INSERT INTO t VALUES " + piece * (1_000_000 // len(piece))).is_read


TRICKS = ["'", '"', "\\", "--", "/*", "*/", "$$", "$a$", "$A$", ";", "\n", "\r", " ", "e", "(", ")", "é", "\xa0", "%s"]
noise = st.lists(st.sampled_from([*TRICKS, "spoil()", "SET app.a = 1", "FOR UPDATE"]), max_size=4).map("".join)
gap = st.one_of(
    st.sampled_from([" ", "\n", "\t", "\f", "/**/"]),
    noise.map(lambda text: f"/* {text} */"),
    noise.map(lambda text: f"/*/*{text}*/ {text} */"),
    noise.map(lambda text: f"--{text}\n"),
)
decoy = st.one_of(
    noise.map(lambda text: "'" + text.replace("'", "''") + "'"),
    noise.map(lambda text: "E'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"),
    noise.map(lambda text: "E'a'\n'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"),
    noise.map(lambda text: f"$a${text}$a$"),
    noise.map(lambda text: '1 AS "x' + text.replace('"', '""') + '"'),
    st.sampled_from(["1 AS a$a$", "1 AS é$$", "2 %1", "1.e1", "name'x'", "N'x'", "'a' LIKE 'a' ESCAPE '\\'"]),
)
effect = st.sampled_from(
    [
        ["spoil", "(", ")"],
        ['"spoil"', "(", ")"],
        ["public", ".", "SPOIL", "(", ")"],
        ['"Odd""name"', "(", ")"],
        ["3 %spoil", "(", ")"],
        ["random", "(", "'mine'", ")"],
        ["set_config", "(", "'app.a'", ",", "'1'", ",", "false", ")"],
        ["nextval", "(", "'counter'", ")"],
        ["pg_advisory_lock", "(", "1", ")"],
        ["(", "SELECT", "a", "FROM", "hiding", ")"],
        ["(", "SELECT", "t", ".", "as_column", "FROM", "t", ")"],
        ["(", "SELECT", "a", "FROM", "guarded", ")"],
        ["(", "SELECT", "a", "FROM", "t", "FOR", "UPDATE", ")"],
        ["1", ";", "SET", "app.a", "=", "1", ";", "SELECT", "1"],
        ["1", ";", "UPDATE", "t", "SET", "a", "=", "2", ";", "SELECT", "1"],
        ["1"],
    ]
)


@st.composite
def selects(draw):
    words = ["SELECT", draw(decoy), ",", *draw(effect), ",", draw(decoy)]
    return "".join(word + draw(gap) for word in words)


@pytest.mark.parametrize("framework", ["django"])
def test_nothing_that_writes_or_sets_state_is_called_a_plain_read(make_site, admin, cluster):
    """The server is the judge: each statement that we call plain is run, and must leave no trace."""
    spoil = "RETURNS int LANGUAGE sql AS $$ SELECT set_config('app.a', '1', false)::int $$"
    admin(f"""CREATE FUNCTION spoil() {spoil}; CREATE FUNCTION "Odd""name"() {spoil};
        CREATE FUNCTION random(text) {spoil};
        CREATE TABLE t AS SELECT 1 AS a; CREATE SEQUENCE counter; CREATE FUNCTION as_column(t) {spoil};
        CREATE VIEW inner_view AS SELECT spoil() AS a; CREATE VIEW hiding AS SELECT a FROM inner_view;
        CREATE TABLE guarded AS SELECT 1 AS a; ALTER TABLE guarded ENABLE ROW LEVEL SECURITY;
        CREATE POLICY p ON guarded USING (spoil() = 1)""")
    site = make_site()
    writer = site.database.writer
    trace = """SELECT coalesce(current_setting('app.a', true), '') <> '' OR txid_current_if_assigned() IS NOT NULL
        OR EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())"""
    plain = []

    @settings(max_examples=600)
    @given(selects())
    def check(sql):
        found = classify(sql)
        if found.is_read and writer.catalog.look_up(found.names, sql, connection) <= Effect.TRANSACTION:
            try:
                judge.execute(sql)
                plain.append(sql)
                assert judge.execute(trace).fetchone() == (False,)
            except psycopg.Error as error:
                assert error.sqlstate != "25006"
            finally:
                judge.rollback()

    with cluster.primary.connect(site.dbname) as judge, writer.main.loan() as loan:
        now = time.monotonic()
        connection = writer.main.acquire(loan, now, now + 10, now + 10)
        judge.execute("SET ROLE pg_read_all_data")
        judge.autocommit, judge.read_only = False, True
        check()
    assert len(plain) > 5


def test_a_huge_text_is_not_scanned():
    text = "INSERT INTO t VALUES " + "(1::integer, NULL), " * 500_000
    tracemalloc.start()
    try:
        assert classify(text).pin == "statement"
        assert tracemalloc.get_traced_memory()[1] < len(text) / 10
    finally:
        tracemalloc.stop()
