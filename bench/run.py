"""Benchmarks. Each case runs Tagloom and a baseline in the same run; a ratio above 1 means Tagloom is better."""

import argparse
import json
import os
import tempfile
from importlib import import_module
from pathlib import Path

NAMES = ("step", "captions", "scan")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=NAMES)
    parser.add_argument("--json", action="store_true", help="print one JSON object for each case")
    parser.add_argument("--tiny", action="store_true", help="rehearse at a size that takes seconds")
    parser.add_argument(
        "--vae", help="step: a diffusers VAE, such as stabilityai/sd-vae-ft-mse, in place of a random one"
    )
    parser.add_argument("--everydream2", help="scan: a checkout of EveryDream2, to compare the first scan with")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TAGLOOM_CACHE"] = str(Path(scratch, "cache"))
        for case, unit, ours, baseline in import_module(f"{options.name}_bench").cases(Path(scratch), options):
            row = {"case": case, "unit": unit, "ours": ours, "baseline": baseline, "ratio": baseline / ours}
            text = f"{case}: {ours:.3g} {unit} against {baseline:.3g} ({row['ratio']:.2f}x)"
            print(json.dumps(row) if options.json else text, flush=True)


if __name__ == "__main__":
    main()
