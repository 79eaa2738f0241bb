"""What is asked: a table, its totals, a distance and an order."""
