"""Who is running a statement: the unit of work, and the overrides in force."""
