"""The kernels beside the best route in NumPy or torch from the same input. Wrong values fail; slow ones never do.

python -m benchmarks.kernels [--small] [--device cuda] [score] [search] [distributions] [columns] [quantiles]
"""

import argparse

from benchmarks import kernels_quantiles, kernels_score, kernels_search
from benchmarks.common import report_results
from probestore import kernels

TABLES = {
    "score": kernels_score.measure_scoring,
    "search": kernels_search.measure_sizes,
    "distributions": kernels_search.measure_distributions,
    "columns": kernels_search.measure_columns,
    "quantiles": kernels_quantiles.measure_quantiles,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; all by default")
    parser.add_argument("--small", action="store_true", help="sizes that take seconds")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    print("back ends:", *kernels.get_backends())
    for name in options.tables or TABLES:
        report_results(f"kernels-{name}-{options.device}", list(TABLES[name](options.small, options.device)))


if __name__ == "__main__":
    main()
