"""The mean of each metric in a results file, with its standard error, as a Markdown table.

python benchmarks/faithfulness.py FILE
"""

import sys

import numpy as np

import hookrun

COLUMNS = ("deletion", "deletion_random", "insertion", "insertion_random")


def main(path):
    with hookrun.open(path) as results:
        metrics = {name.rpartition("/")[2]: array[:] for name, array in results.metrics.items()}
    print("| method | " + " | ".join(COLUMNS) + " |\n" + "|---" * (len(COLUMNS) + 1) + "|")
    for method in dict.fromkeys(name.partition(".")[0] for name in metrics):
        columns = (metrics[f"{method}.{column}"] for column in COLUMNS)
        cells = (f"{values.mean():.3f} ± {values.std(ddof=1) / np.sqrt(len(values)):.3f}" for values in columns)
        print(f"| `{method}` | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main(*sys.argv[1:])
