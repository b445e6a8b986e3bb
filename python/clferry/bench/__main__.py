"""Times clferry beside each array library's own copies, and compares every result.

Libraries that are not installed, or that find no GPU, are skipped.
"""

import argparse
import importlib.util
import os
import re

from . import all_reduce, arrays, layouts, loaders, models
from .timing import HEADER, Call

# The loaders come first, since they fork, which JAX forbids once it has started its threads.
_WORKS = ("loaders", "models", "layouts", "all-reduce", "arrays")


def _sizes(text: str) -> list[int]:
    found = [
        re.fullmatch(r"\s*0*([1-9]\d*)\s*(?:([KM])(?:i?B)?)?\s*", s, re.IGNORECASE)
        for s in text.split(",")
    ]
    if not all(found):
        raise argparse.ArgumentTypeError("it takes whole MiB or KiB, such as 4K,1,256")
    return [int(size[1]) << (10 if size[2] in ("K", "k") else 20) for size in found if size]


def main() -> None:
    parser = argparse.ArgumentParser("python -m clferry.bench", description=__doc__)
    parser.add_argument(
        "--sizes",
        type=_sizes,
        default="4K,64K,1,4,16,64,256",
        help="those of the arrays, in MiB or with a K in KiB (default: %(default)s)",
    )
    parser.add_argument("--work", nargs="+", choices=_WORKS, default=_WORKS, help="default: all")
    arguments = parser.parse_args()
    if importlib.util.find_spec("numpy") is None:
        raise SystemExit("the benchmark needs NumPy")
    # JAX would take most of the GPU's memory for itself.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    mains: list[Call] = [
        loaders.main,
        models.main,
        layouts.main,
        all_reduce.main,
        lambda: arrays.main(arguments.sizes),
    ]
    print(HEADER, flush=True)
    for work, run in zip(_WORKS, mains, strict=True):
        if work in arguments.work:
            run()


if __name__ == "__main__":
    main()
