"""Paths and URLs, files that appear whole, and saved state."""
