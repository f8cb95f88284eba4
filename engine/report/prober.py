"""The losses of probes under the weights that are loaded now."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from ..captions.caption import Caption
from ..dataset.caption_set import Picks
from ..families.model import Conditioning
from ..randomness import generator
from ..runs.job import TrainingJob
from ..training.batch import Batch
from ..training.data.batches import Share, prepare, tokenize
from ..training.data.latents import LatentCache
from ..training.data.text import encode_each
from ..training.objectives import make_objective
from ..training.predictor import Predictor
from .probes import TagProbe, distinct_captions

TIMES = (0.5, 0.65, 0.8, 0.95)  # with less noise the picture gives itself away, and words hardly matter
_DRIFT_IMAGES = 8
_PLAIN_TIMES = {"min_timestep": 0, "max_timestep": 1000, "timestep_sampling": "uniform", "timestep_shift": 1}


class Prober:
    """The first call must be for the base model, which drift is measured from."""

    def __init__(
        self,
        job: TrainingJob,
        predictor: Predictor,
        cache: LatentCache,
        probes: Sequence[TagProbe],
        trigger: str,
        at_once: int,
    ) -> None:
        self._job = job
        self._predictor = predictor
        self._cache = cache
        self._probes = probes
        self._at_once = at_once
        plain = replace(job.settings, **_PLAIN_TIMES)  # type: ignore[arg-type]
        self._objective = make_objective(predictor.model.schedule, plain, predictor.hardware.device)
        self._captions = distinct_captions(probes)
        untriggered = [(probe.row, probe.without_tag) for probe in probes if probe.tag == trigger]
        self._base_errors: dict[tuple[int, Caption], Tensor | None] = dict.fromkeys(untriggered[:_DRIFT_IMAGES])
        self._texts: list[Conditioning] = []

    @property
    def passes(self) -> int:
        """Of each call."""
        return len(TIMES) * len(self._captions)

    def measure(self, count: Callable[[int], object]) -> tuple[list[tuple[float, float]], float]:
        """Each probe's loss with its tag and without it, and the drift. `count` is told of passes as they are done."""
        losses = {}
        moved = 0.0
        missed = 0.0
        with self._predictor.evaluating():
            if not self._texts or self._job.settings.train_text_encoder:
                self._texts = self._encoded()
            for row, group in groupby(zip(self._captions, self._texts, strict=True), lambda pair: pair[0][0]):
                batch = self._batch(row)
                for key, text in group:
                    errors = self._errors(batch, text)
                    losses[key] = (errors.square() * batch.weights).mean().item()
                    if key in self._base_errors:
                        base = self._base_errors[key]
                        base = self._base_errors[key] = errors if base is None else base
                        moved += (errors - base).square().mean().item()
                        missed += base.square().mean().item()
                    count(len(TIMES))
        pairs = [(losses[probe.row, probe.with_tag], losses[probe.row, probe.without_tag]) for probe in self._probes]
        return pairs, (moved / missed) ** 0.5 if missed else 0.0

    def _encoded(self) -> list[Conditioning]:
        predictor = self._predictor
        prompts = self._job.captions.of_prompts(caption for _, caption in self._captions)
        tokens, _ = tokenize(predictor.model, prompts, prompts.once())
        return list(encode_each(predictor, tokens))

    def _batch(self, row: int) -> Batch:
        """The image at each time, with the same noise in every call."""
        picks = Picks(0, np.full(len(TIMES), row), np.zeros(len(TIMES), np.int64))
        batch = prepare(self._job, self._cache, Share(picks, torch.zeros(len(TIMES)), 1, {}))
        is_weighed = self._job.settings.masked_loss and batch.weights.any()
        if is_weighed:
            weights = batch.weights / batch.weights.max()
        else:
            weights = torch.ones_like(batch.weights)
        random = generator(self._job.captions.recipe.seed, "response", row)
        noise = torch.from_numpy(random.standard_normal(batch.noise.shape, np.float32))
        plain = replace(batch, noise=noise, timestep_quantiles=torch.tensor(TIMES), weights=weights)
        return plain.to(self._predictor.hardware.device)

    def _errors(self, batch: Batch, text: Conditioning) -> Tensor:
        errors = []
        for part in batch.split(self._at_once):
            noised = self._objective.add_noise(part.latents, part.noise, part.timestep_quantiles)
            own = {name: t.to(part.noise.device).repeat_interleave(len(part.noise), 0) for name, t in text.items()}
            errors.append(self._predictor.predict(noised.noisy, noised.time, own | part.conditions) - noised.target)
        return torch.cat(errors)
