"""`apply` with temperature scaling on two workers, in copies. Run as: python -m benchmarks.apply"""

import os
import shutil

import click
import numpy as np

import distcal
from benchmarks.cluster import peak_memory, time_copy, workers, workspace
from benchmarks.common import softmax_table
from distcal.api.apply import apply
from distcal.calibrators import TemperatureScaling
from distcal.storage.model_file import Model


@click.command(help=__doc__)
@click.option("--rows", default=10_000_000, show_default=True)
@click.option("--classes", default=10, show_default=True)
def main(rows: int, classes: int) -> None:
    with workspace() as folder:
        table, targets = distcal.synth(folder / "in", rows, classes=classes)
        small, _ = distcal.synth(folder / "small", 16_000, classes=classes)
        names = np.array([line.split(",")[0] for line in targets.read_text().splitlines()[1:]])
        p = softmax_table(5_000, classes)
        labels = (np.log(p) / 2 + np.random.default_rng(1).gumbel(size=p.shape)).argmax(axis=1)
        model = Model(TemperatureScaling().fit(p, names[labels], classes=names))
        with workers() as client:
            apply(small, model, folder / "warm", client=client, partition_rows=2_000)
            os.sync()
            seconds = apply(table, model, folder / "output", client=client).seconds
            shutil.rmtree(folder / "output")
            memory = peak_memory(client)
            copy = time_copy(table, folder, client)
    print(f"{rows:,} × {classes}: {seconds:.1f} s, {memory}")
    print(f"  a copy takes {copy:.1f} s, so {seconds / copy:.2f} copies")


if __name__ == "__main__":
    main()
