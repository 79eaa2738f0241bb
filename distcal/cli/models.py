"""The commands `fit`, `apply` and `estimate-targets`."""

import click

COMMANDS: list[click.Command] = []
