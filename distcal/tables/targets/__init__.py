"""The targets: reading them, and fitting them to a table."""
