"""What is known of the population: reading it, settling its units, and reconciling its sources."""
