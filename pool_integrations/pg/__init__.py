"""One physical PostgreSQL connection: its socket, its reset, and a statement's round trip."""
