"""The data, and the right reply of each view. Requests are numbered, and the number picks the rows."""

ROWS = 100_000
BULK_ROWS = 50_000
DISTINCT = 2_000
PAUSE = 0.05
ON_STANDBY = " from the standby"

SCHEMA = f"""
CREATE TABLE item (id integer PRIMARY KEY, name text NOT NULL);
INSERT INTO item SELECT id, 'item-' || id FROM generate_series(1, {ROWS}) AS id;
CREATE TABLE note (id serial PRIMARY KEY, number integer NOT NULL);
CREATE VIEW located_item AS
    SELECT id, name || CASE current_setting('cluster_name') WHEN 'node-1' THEN '' ELSE '{ON_STANDBY}' END AS name
    FROM item;
ANALYZE item;
"""
_MISSING_IDS = ", ".join(["9999999"] * (2**20 // 9))


def keys(number, count):
    return [(number + offset) % 1000 + 1 for offset in range(count)]


def names(number, count):
    return " ".join(f"item-{key}" for key in keys(number, count))


def megabyte_statement(number):
    return f"SELECT name FROM item WHERE id IN ({keys(number, 1)[0]}, -{number}, {_MISSING_IDS})"


def distinct_statements(number):
    """They differ in a name as well as a literal, so no two have the same shape."""
    return (
        f"SELECT name AS c_{number}_{at} FROM item WHERE id = {key}" for at, key in enumerate(keys(number, DISTINCT))
    )


def digest(rows):
    """Of `(id, name)` rows, in any order."""
    return str(sum(key + len(name) for key, name in rows))


def answer(view, number):
    match view:
        case "one_read" | "raw" | "routed" | "megabyte":
            return names(number, 1)
        case "read_wait_read":
            return names(number, 2)
        case "ten_reads":
            return names(number, 10)
        case "reads_wait_read":
            return names(number, 11)
        case "distinct":
            return names(number, DISTINCT)
        case "pinned":
            return f"{names(number, 1)} {number}"
        case "fetch" | "iterate":
            digits = sum(ROWS + 1 - 10**power for power in range(len(str(ROWS))))
            return str(ROWS * (ROWS + 1) // 2 + ROWS * len("item-") + digits)
        case "health/pool":
            return '{"status": "ok"}'
        case _:  # What the writing views did is checked in the database.
            return "done"
