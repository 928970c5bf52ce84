"""The servers of one database: writer and reader, freshness and failover. It knows no framework."""
