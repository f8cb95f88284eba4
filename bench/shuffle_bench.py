"""Does shuffling help? A toy study: the demo model is taught new words for colours, sizes and grounds.

Each caption is `a SHAPE, COLOUR, SIZE, two tags that mean nothing, GROUND`, and the limit has room for all but one tag.
"""

import random
import statistics
from argparse import Namespace
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from unittest.mock import Mock

import torch
import yaml

from tagloom.engine.dataset.caption_set import CaptionSet
from tagloom.engine.demo.model import write_model
from tagloom.engine.demo.recognition import recognise
from tagloom.engine.demo.shapes import COLOURS, GROUNDS, RADII, SHAPES, Scene
from tagloom.engine.runs.job import TrainingJob
from tagloom.engine.runs.setup import plan_job
from tagloom.engine.settings import TrainSettings
from tagloom.engine.settings.prompts import SamplePrompt
from tagloom.engine.training.data.batches import steps
from tagloom.engine.training.outputs.samples import draw_samples
from tagloom.engine.training.starting import load
from tagloom.engine.training.step import Trainer

MORE_IS_BETTER = True
# One token each, and unknown to the model.
_NEW = ("ruby", "jade", "navy", "lemon", "plum", "giant", "tiny", "day", "night")
_WORDS = dict(zip([*COLOURS, *RADII, *GROUNDS], _NEW, strict=True))
_FILLERS = ("sketch", "study")
_ORDERS = {
    "fixed": {"weighted_shuffle": False},
    "shuffled": {"weighted_shuffle": False, "shuffle_tags": True},
    "weighted": {},
}
_SETTINGS = {"max_tokens": 10, "batch_size": 4, "rank": 8, "learning_rate": 3e-3, "train_text_encoder": True}
_SETTINGS |= {"sample_steps": 6, "sample_cfg": 2, "device": "cpu"}


def cases(scratch: Path, options: Namespace) -> Iterator[tuple[object, ...]]:
    torch.set_num_threads(1)
    write_model(scratch / "model", "sd15")
    scenes = [Scene(*parts) for parts in product(SHAPES[:3], COLOURS, RADII, GROUNDS)]
    (scratch / "data").mkdir()
    for number, scene in enumerate(scenes):
        colour, size, ground = (_WORDS[part] for part in scene[1:])
        tags = [{"tag": tag, "weight": 1 if tag in _FILLERS else 4} for tag in (colour, size, *_FILLERS, ground)]
        (scratch / "data" / f"{number}.yaml").write_text(
            yaml.safe_dump({"main_prompt": f"a {scene.shape}", "tags": tags})
        )
        scene.draw().save(scratch / "data" / f"{number}.png")
    seeds, steps = (range(2), 8) if options.tiny else (range(5), 1600)
    base = _SETTINGS | {"data": scratch / "data", "model": scratch / "model", "steps": steps}
    scores = {
        name: [_scores(base | order | {"seed": seed}, scenes) for seed in seeds] for name, order in _ORDERS.items()
    }
    for measure in scores["fixed"][0]:
        shares = {name: [100 * one[measure] for one in runs] for name, runs in scores.items()}
        for name in ("shuffled", "weighted"):
            spreads = {
                "deviation": statistics.stdev(shares[name]),
                "baseline_deviation": statistics.stdev(shares["fixed"]),
            }
            yield (
                f"{measure}: {name}, against fixed",
                "%",
                *map(statistics.fmean, (shares[name], shares["fixed"])),
                spreads,
            )


def _scores(values: dict[str, object], scenes: list[Scene]) -> dict[str, float]:
    job = plan_job(CaptionSet.from_settings(values), TrainSettings.pick(values))
    trainer, cache, stepper, _ = load(job, None, Mock())
    scores = {}
    for number, step in enumerate(steps(job, cache, 0, trainer.predictor, encode=True), 1):
        stepper.step(step.batches, number)
        if number in (job.last_step // 4, job.last_step):
            scores |= {f"{name}, step {number}": share for name, share in _measure(trainer, job, scenes).items()}
    return scores


def _measure(trainer: Trainer, job: TrainingJob, scenes: list[Scene]) -> dict[str, float]:
    chance = random.Random(0)
    asked = chance.sample(scenes, 30)

    def share(parts: slice, *tag_lists: list[str]) -> float:
        prompts = [", ".join([f"a {scene.shape}", *tags]) for scene, tags in zip(asked, tag_lists, strict=True)]
        drawn = map(recognise, draw_samples(trainer.predictor, list(map(SamplePrompt, prompts)), job.captions))
        return statistics.fmean(seen[parts] == scene[parts] for seen, scene in zip(drawn, asked, strict=True))

    words = [[_WORDS[part] for part in scene[1:]] for scene in asked]
    return {
        "Colour and size, in the written order": share(slice(1, 3), *([c, s, *_FILLERS] for c, s, _ in words)),
        "Colour and size, in an unseen order": share(
            slice(1, 3), *(chance.choice(([*_FILLERS, s, c], [s, _FILLERS[0], c, _FILLERS[1]])) for c, s, _ in words)
        ),
        "The ground, which stood past the limit": share(slice(3, 4), *([c, s, g] for c, s, g in words)),
    }
