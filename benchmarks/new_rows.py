"""What --save-model adds to a run, and what `apply` then takes, in copies on two workers.

Run as: python -m benchmarks.new_rows
"""

import os
import shutil
from typing import Any

import click

import distcal
from benchmarks.cluster import time_copy, workers, workspace
from benchmarks.common import timed

JOBS: dict[str, dict[str, Any]] = {
    "raking": {"method": "rake"},
    "KL, 10 bands": {"distance": "kl", "bands": 10},
    "strict order": {"order": "strict"},
}


@click.command(help=__doc__)
@click.option("--rows", default=5_000_000, show_default=True)
@click.option("--strata", default=0, help="With none, the table has one set of totals.")
def main(rows: int, strata: int) -> None:
    with workspace() as folder, workers() as client:
        table, targets = distcal.synth(folder / "in", rows, strata=strata or None)
        output, model = folder / "output", folder / "model.json"
        shared: dict[str, Any] = {"client": client, "overwrite": True}

        def measure(options: dict[str, Any]) -> tuple[float, float, float, dict[str, Any]]:
            job: dict[str, Any] = shared | options | {"keep_unconverged": True}
            job["by"] = "stratum" if strata else None
            os.sync()
            plain = timed(lambda: distcal.run(table, targets, output, **job))[0]
            saving, ran = timed(
                lambda: distcal.run(table, targets, output, save_model=model, **job)
            )
            shutil.rmtree(output)
            applying = timed(lambda: distcal.apply(table, model, output, **shared))[0]
            shutil.rmtree(output)
            return plain, saving, applying, ran.saved_map or {}

        for name, options in JOBS.items():
            measure(options)  # The first time compiles.
            *seconds, found = measure(options)
            copy = time_copy(table, folder, client)
            plain, saving, applying = (own / copy for own in seconds)
            print(
                f"{name}: run {plain:.1f}, with --save-model {saving:.1f}, apply {applying:.1f} "
                f"copies of {copy:.1f} s; {model.stat().st_size / 1e3:,.0f} kB; {found}",
                flush=True,
            )


if __name__ == "__main__":
    main()
