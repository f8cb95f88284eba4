"""Benchmarks. Each case runs Tagloom and a baseline in the same run; a ratio above 1 means Tagloom is better."""

import argparse
import json
import os
import tempfile
from importlib import import_module
from pathlib import Path

NAMES = (
    "ops",
    "step",
    "startup",
    "gpu",
    "memory",
    "gradients",
    "captions",
    "scan",
    "plan",
    "editing",
    "ui",
    "interfaces",
    "tools",
    "shuffle",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=NAMES)
    parser.add_argument("--json", action="store_true", help="print one JSON object for each case")
    parser.add_argument("--tiny", action="store_true", help="rehearse at a small size, on any device")
    parser.add_argument("--kohya", help="step, startup, gpu, gradients: a checkout of kohya's sd-scripts")
    parser.add_argument("--kohya-python", help="the Python that runs it. Default: this one")
    parser.add_argument("--onetrainer", help="step, startup, gpu: a checkout of OneTrainer, likewise")
    parser.add_argument("--onetrainer-python", help="the Python that runs it. Default: this one")
    parser.add_argument("--cases", help="gpu, memory, gradients: which of those in its file, with commas between")
    parser.add_argument("--patience", type=float, default=420, help="gpu: the seconds that warming up may take")
    parser.add_argument("--profiles", help="gpu: a folder that gets a profile of one step of each of Tagloom's runs")
    parser.add_argument("--played", type=int, help="memory: play only the plans for so many GB, and estimate the rest")
    parser.add_argument("--scratch", help="a folder that keeps the models and the cache for the next time")
    parser.add_argument("--modes", default="lora,full", help="step: which modes to time")
    parser.add_argument("--everydream2", help="scan: a checkout of EveryDream2, to compare the first scan with")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = options.scratch or temporary
        os.environ |= {"TAGLOOM_CACHE": str(Path(scratch, "cache")), "HF_HUB_OFFLINE": "1"}
        os.environ["TAGLOOM_HOME"] = str(Path(scratch, "home"))
        module = import_module(f"{options.name}_bench")
        for case, unit, ours, baseline, *more in module.cases(Path(scratch), options):
            ratio = ours / baseline if getattr(module, "MORE_IS_BETTER", False) else baseline / ours
            extras = more[0] if more else {}
            row = {"case": case, "unit": unit, "ours": ours, "baseline": baseline, "ratio": ratio} | extras
            text = f"{case}: {ours:.5g} {unit} against {baseline:.5g} ({ratio:.2f}x)"
            text += "".join(f", {name.replace('_', ' ')} {value:.4g}" for name, value in extras.items())
            print(json.dumps(row) if options.json else text, flush=True)


if __name__ == "__main__":
    main()
