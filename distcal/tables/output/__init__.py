"""What a job writes, and where."""
