"""Measuring what each save of a run has learned, and drawing the saves side by side."""

from dataclasses import replace
from pathlib import Path

from PIL import Image

from ..cache import using_cache
from ..dataset.exposure import measure_exposure
from ..errors import TagloomError, blaming
from ..families.model import Model
from ..files import publishing
from ..jobs.events import Watcher
from ..jobs.serving import JobContext
from ..runs.account import Account
from ..runs.charts import labelled_grid
from ..runs.job import TrainingJob
from ..runs.run import Run
from ..settings.prompts import SamplePrompt
from ..training.arithmetic import kept_arithmetic
from ..training.machine.hardware import wait_for_cards
from ..training.outputs.samples import draw_samples
from ..training.placement.loading import load_predictor
from ..training.placement.placement import Placement
from ..training.placement.planner import Planned
from ..training.predictor import Predictor
from ..training.starting import load_to_fit, open_job
from ..training.tuning.record import Trial, TuningRecord
from ..training.tuning.ways import PREFETCHING
from .prober import TIMES, Prober
from .probes import Probes, choose_probes
from .report import Report, grid_at
from .wording import spaced

STRENGTHS = (0.5, 0.75, 1.0)
_GRID_SAVES = 5
_GRID_SHARE = 0.25  # of the passes
_COUNTED_DRAWS = 100_000


class _Passes:
    def __init__(self, total: int, watch: Watcher) -> None:
        self._watch = watch
        self.total = total
        self.done = 0

    def count(self, phase: str, more: int) -> None:
        self.done += more
        self._watch(phase, self.done, self.total)


def measure(context: JobContext, folder: str, passes: int) -> None:
    """It leaves the report in the run folder."""
    run = Run(Path(folder))
    wait_for_cards(run.settings(), context)
    with using_cache():
        _measure(run, passes, context.count).write(run)


def _measure(run: Run, budget: int, watch: Watcher) -> Report:
    job = run.job()
    saves = run.saves()
    pictures = len(STRENGTHS) * min(len(saves), _GRID_SAVES)
    prompts = _affordable(job, _GRID_SHARE * budget / pictures)
    drawing = pictures * sum(_cost(job, prompt) for prompt in prompts)
    probes = choose_probes(job.captions, (budget - drawing) // (len(TIMES) * (len(saves) + 1)))
    if not probes.images:
        raise TagloomError("its captions hold no tags and no trigger, so there is nothing to measure", file=run.folder)
    if not probes.chosen:
        raise TagloomError(f"{budget} passes are too few for {len(saves)} saves", "Allow more passes.")
    model, cache, hardware = open_job(job, watch)
    settings, storages, _ = kept_arithmetic(job.settings, next(reversed(run.states()), None))

    def load_as(model: Model, planned: Planned) -> tuple[Predictor, Placement]:
        placement = planned.placement
        prefetching = TuningRecord.of(job, settings, hardware, placement).trials.get(PREFETCHING, Trial())
        placement = replace(placement, prefetch=settings.autotune and not prefetching.failure)
        return load_predictor(model, settings, hardware, placement, job.captions.recipe.seed)[0], placement

    predictor, placement = load_to_fit(job, settings, storages, model, hardware, load_as, note=lambda _: None)
    hardware.confine(False)  # nothing here could plan again
    if placement.checkpointed or placement.swapped:
        at_once = placement.images_at_once
    else:
        at_once = len(TIMES)
    prober = Prober(job, predictor, cache, probes.chosen, probes.trigger, at_once)
    counter = _Passes(prober.passes * (len(saves) + 1) + drawing, watch)
    measured = [prober.measure(lambda more: counter.count("Measuring", more))]
    for path in saves.values():
        with blaming(path):
            predictor.adapter.load_save(path)
        measured.append(prober.measure(lambda more: counter.count("Measuring", more)))
    examples = job.captions.dataset.examples
    validation = Account.read(run).progress.validation
    steps = [0, *saves]
    own_images = [example for example in examples if not example.caption.regularises]
    report = Report(
        passes=budget,
        trigger=probes.trigger,
        exposure=_exposure(job, probes, max(saves)),
        image_count=len(own_images),
        probes=[(examples[probe.row].name, examples[probe.row].path, probe.tag) for probe in probes.chosen],
        steps=steps,
        losses=[losses for losses, _ in measured],
        drifts=[drift for _, drift in measured],
        held_out=[validation.get(step) for step in steps],
        prompts=[],
    )
    if prompts:
        _draw_grids(run, job, predictor, prompts, report.best.step, counter)
    return replace(report, prompts=[prompt.text for prompt in prompts])


def _cost(job: TrainingJob, prompt: SamplePrompt) -> int:
    """With guidance, each step takes two passes."""
    return 2 * (prompt.steps or job.settings.sample_steps)


def _affordable(job: TrainingJob, passes: float) -> list[SamplePrompt]:
    prompts = []
    for prompt in job.sample_prompts:
        passes -= _cost(job, prompt)
        if passes >= 0:
            prompts.append(prompt)
    return prompts


def _exposure(job: TrainingJob, probes: Probes, last_step: int) -> dict[str, tuple[int, float]]:
    """Over the epochs that were trained. Main prompts are not counted there, since they are always seen."""
    trained = job.plan.locate(last_step * job.settings.accumulation - 1)[0] + 1
    epochs = min(trained, int(_COUNTED_DRAWS // max(job.captions.multiplies.sum(), 1)) + 1)
    counted = {tag.tag: tag for tag in measure_exposure(job.captions, 0, epochs).tags}
    drawn = {probe.tag for probe in probes.chosen if job.captions.multiplies[probe.row]}
    held_out = {probe.tag for probe in probes.chosen} - drawn
    exposure = {}
    for tag, images in probes.images.most_common():
        if tag in counted and tag != probes.trigger:
            exposure[tag] = max(images, counted[tag].images), counted[tag].seen
        else:
            exposure[tag] = images, 0.0 if tag in held_out else 1.0
    return exposure


def _draw_grids(
    run: Run, job: TrainingJob, predictor: Predictor, prompts: list[SamplePrompt], best: int, counter: _Passes
) -> None:
    saves = run.saves()
    steps = spaced(list(saves), _GRID_SAVES, best)
    grids: list[list[list[Image.Image]]] = [[[] for _ in STRENGTHS] for _ in prompts]
    for step in steps:
        for row, strength in enumerate(STRENGTHS):
            predictor.adapter.load_save(saves[step], strength)
            for grid, picture in zip(grids, draw_samples(predictor, prompts, job.captions), strict=True):
                grid[row].append(picture)
            counter.count("Drawing the grids", sum(_cost(job, prompt) for prompt in prompts))
    columns = [f"step {step} (best)" if step == best else f"step {step}" for step in steps]
    for number, grid in enumerate(grids):
        with publishing(grid_at(run, number)) as scratch:
            labelled_grid(grid, columns, [f"at {strength:g}" for strength in STRENGTHS]).save(scratch, "PNG")
