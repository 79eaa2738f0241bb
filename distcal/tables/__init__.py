"""Reading, checking and writing tables, a partition at a time."""
