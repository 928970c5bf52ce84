"""What a statement may do to its session, as far as its text and the catalog can show."""
