"""Repeat the two papers' experiments, and print their figures beside ours.

    python scripts/reproduce.py --data DIR

docs/papers.md says where to get the data sets, and how to lay them out in DIR.
"""

from pathlib import Path

import click
from papers import binary_ternary, elastic_net

PARTS = {
    "1-table-2": binary_ternary.table_2,
    "1-table-3": binary_ternary.table_3,
    "1-figure-2": binary_ternary.figure_2,
    "1-figure-4": binary_ternary.figure_4,
    "1-figure-5": binary_ternary.figure_5,
    "2-table-3": elastic_net.table_3,
    "2-table-3-gaussian": elastic_net.table_3_gaussian,
    "2-spread": elastic_net.spread,
    "2-dorothea": elastic_net.dorothea,
    "2-figure-wide": elastic_net.figure_wide,
}


@click.command(help=__doc__.splitlines()[0])
@click.option(
    "--data", type=click.Path(exists=True, file_okay=False, path_type=Path), required=True
)
@click.option(
    "--part", "parts", type=click.Choice(list(PARTS)), multiple=True, help="[default: all]"
)
@click.option("--splits", default=10, show_default=True, help="Random splits to average over.")
@click.option("--figures", type=Path, default="figures", show_default=True, help="Where to draw.")
def main(data: Path, parts: tuple[str, ...], splits: int, figures: Path) -> None:
    for part in parts or PARTS:
        if figure := PARTS[part](data, splits):
            figures.mkdir(parents=True, exist_ok=True)
            figure.savefig(path := figures / f"paper-{part}.png", dpi=100)
            print(f"\nDrew {path}")


if __name__ == "__main__":
    main()
