"""Plots how each packer packs the same documents. Generates docs/packers.png."""

import argparse

import grain
import numpy as np
from matplotlib import pyplot

import grain_packing


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", help="output image path, such as docs/packers.png")
    output_path = parser.parse_args().output

    lengths = np.random.default_rng(3).lognormal(np.log(150), 0.6, 38).clip(1, 512)
    documents = grain.MapDataset.source([{"x": np.ones(int(n), int)} for n in lengths])
    packers = {
        "ConcatThenSplit: cuts documents": grain_packing.ConcatThenSplitIterDataset,
        "BinPack: keeps documents whole": grain_packing.BinPackIterDataset,
    }
    figure, axes = pyplot.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
    for ax, (title, packer) in zip(axes, packers.items()):
        grain_packing.plot_rows(packer(documents, length_struct={"x": 512}), ax=ax)
        ax.set_title(title)
    figure.savefig(output_path, dpi=110)


if __name__ == "__main__":
    main()
