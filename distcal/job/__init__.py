"""What every job shares: its lifecycle, its files, its table and its record."""
