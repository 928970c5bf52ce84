"""The logical connection, which looks like psycopg's and borrows a physical one when a statement needs it."""
