"""Checking a table's columns and rows, and reading them as numbers."""
