"""The commands `evaluate` and `tradeoff`."""

import click

COMMANDS: list[click.Command] = []
