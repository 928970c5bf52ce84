"""Every kind of outage, under continuous reads and writes."""

import pytest

from .ledger import Load, audit
from .outages import OUTAGES, silence

MAX_OPEN = 3


@pytest.mark.parametrize("outage", OUTAGES)
def test_a_short_outage_fails_only_the_writes_in_flight(ledger_site, cluster, dbname, reader, outage, warnings):
    site = ledger_site(reader=reader, MAX_OPEN=MAX_OPEN, TIMEOUT=4.5 if outage is silence else 20)
    seconds = 1.2 if outage is silence else 0.6
    with Load(site) as load, outage(cluster, seconds) as moved:
        load.wait_for_everyone()
        load.stop()
    in_flight = [
        failure
        for failure in load.failures
        if failure.kind == "write" and not failure.is_timeout and failure.began < moved - seconds / 2
    ]
    assert load.failures == in_flight
    assert len(in_flight) <= MAX_OPEN
    audit(cluster.primary, dbname, load.acknowledged)
    assert max(cluster.writer.peak_connections, cluster.reader.peak_connections) <= MAX_OPEN
    of_the_reader = [line for line in warnings() if line.startswith("the reader")]
    assert len(warnings()) - len(of_the_reader) == 1 and len(of_the_reader) <= 1, warnings()
    assert not reader or site.stats("reader").reads
