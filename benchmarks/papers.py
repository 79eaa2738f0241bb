"""Both papers' experiments. Run as: python -m benchmarks.papers FOLDER

FOLDER holds the real tables, which are not distributed with distcal. Results print as Markdown.
"""

import warnings
from pathlib import Path

import click

from benchmarks import paper_groups, paper_ranks
from distcal import CalibrationWarning


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--only", type=click.Choice(["ranks", "groups"]), help="One paper's experiment.")
@click.option("--shifts", default=10, type=click.IntRange(min=2), help="For each table.")
@click.option("--splits", default=20, type=click.IntRange(min=2), help="Into holdout and test.")
def main(folder: Path, only: str | None, shifts: int, splits: int) -> None:
    warnings.simplefilter("ignore", CalibrationWarning)  # Failures are counted in the results.
    if only != "groups":
        paper_ranks.run(folder, shifts)
    if only != "ranks":
        paper_groups.run(folder, splits)


if __name__ == "__main__":
    main()
