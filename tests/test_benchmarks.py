"""The benchmarks' harness still runs, and still notices a wrong result. No speed is asserted."""

from contextlib import closing

from tests.benchmarks import tables
from tests.benchmarks.arena import Arena, create_tables
from tests.benchmarks.contenders import CONTENDERS
from tests.benchmarks.workloads import WORKLOADS


def test_the_benchmarks_count_round_trips_and_reject_wrong_results(cluster, dbname):
    create_tables(cluster, dbname)
    contenders = [CONTENDERS[name] for name in ("django-ours", "persistent", "flask-ours")]
    read, write = (WORKLOADS[name].resized(quick=True, rounds=3) for name in ("one-read", "one-write"))
    with closing(Arena(cluster, dbname, delay=1)) as arena:
        reads = arena.run(read, contenders)
        assert {name: cell["rate"] > 0 for name, cell in reads.items()} == {each.name: True for each in contenders}
        assert reads["persistent"]["round_trips"] == 2
        assert "speed ÷ Django's pool" in tables.targets({read.name: {"1": reads}})

        cluster.primary.execute("UPDATE item SET name = 'other' WHERE id <= 1000", dbname=dbname)
        assert "'other' instead of 'item-" in arena.run(read, contenders[:1])["django-ours"]["error"]

        lose_rows = """
            CREATE FUNCTION lose() RETURNS trigger AS 'BEGIN DELETE FROM note; RETURN NULL; END' LANGUAGE plpgsql;
            CREATE TRIGGER lose AFTER INSERT ON note EXECUTE FUNCTION lose()
        """
        cluster.primary.execute(lose_rows, dbname=dbname)
        assert "committed 0 rows" in arena.run(write, contenders[2:])["flask-ours"]["error"]
