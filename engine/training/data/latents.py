"""The cache of latents and masks. A file's name holds all that its content depends on, so it cannot go stale."""

import math
import os
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from ...ahead import ahead
from ...cache import trim_cache
from ...dataset.images.buckets import Framing, fit
from ...dataset.images.loading import file_digest, load_mask, load_pixels, mask_file
from ...dataset.survey import THREADS
from ...errors import TagloomError
from ...families.model import Autoencoder, Model
from ...files import cache_folder
from ...runs.job import TrainingJob
from ..machine.hardware import Hardware
from .cache_entries import Arrays, is_whole, read_entry, read_unsummed_entry, write_entry
from .room import in_halves_if_needed

_VERSION = 2  # raise it when the same file would give other pixels
_ENCODING_BYTES = 4000  # for each pixel, at the VAE's peak in fp32


class View(NamedTuple):
    row: int
    framing: Framing
    mirrored: bool = False


class LatentCache:
    def __init__(self, job: TrainingJob, model: Model) -> None:
        self._job = job
        self._model = model
        self._folder = cache_folder() / "latents" / f"v{_VERSION}-{model.autoencoder_digest()}"

    def read(self, view: View) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The latents' mean and deviation, and a mask in 0..1."""
        stored = _trusted(self._path(view))
        mask = np.ones_like(stored["mean"][:1])
        if self._job.settings.masked_loss:
            upright = _trusted(self._mask_path(view))["mask"] / 255
            mask *= np.fliplr(upright) if view.mirrored else upright
        return stored["mean"], stored["deviation"], mask

    def fill(self, hardware: Hardware) -> Iterator[tuple[int, int]]:
        """Encode what is missing, yielding how many of how many are done. With nothing missing, no VAE loads."""
        chances = self._job.flip_chances
        upright = [View(row, framing) for framings in self._job.plan.framings for row, framing in enumerate(framings)]
        views = {}
        for view in upright:
            for mirrored in (chances[view.row] == 1, chances[view.row] > 0):
                trained = view._replace(mirrored=mirrored)
                views[self._path(trained)] = trained
        masks = {}
        if self._job.settings.masked_loss:
            masks = {self._mask_path(view): view for view in upright}
        team = hardware.team
        grown = bool(self._job.checkpoint.pickle or masks)
        parts = [slice(team.rank, None, team.size)]
        if team.size > 1:  # if the machines share no cache, one process on each then makes the others' parts
            parts.append(slice(None) if team.local_rank == 0 else slice(0))
        for part in parts:
            unmasked = [view for path, view in list(masks.items())[part] if not self._has(path, view.row)]
            deque(ahead(self._write_mask, unmasked, THREADS, THREADS), 0)
            own = list(views.items())[part]
            found = ahead(lambda entry: self._has(entry[0], entry[1].row), own, THREADS, 4 * THREADS)
            if missing := [view for (_, view), has in zip(own, found, strict=True) if not has]:
                grown = True
                yield from self._encode(sorted(missing, key=self._size), hardware)
            team.barrier()
        if team.any(grown) and not team.local_rank:  # looking through a full cache takes seconds
            trim_cache({*views, *masks, Path(self._job.checkpoint.path)})
        team.barrier()

    def _has(self, path: Path, row: int) -> bool:
        if is_whole(path):
            return True
        # A stored run goes on even where an image has changed since, as long as the cache still holds its encoding.
        earlier = path.parents[1] / path.parent.name.replace(f"v{_VERSION}-", "v1-", 1) / path.name
        if not earlier.exists() or _is_unchanged(self._job.captions.dataset.examples[row].path, self._digest(row)):
            return False
        if arrays := read_unsummed_entry(earlier):
            write_entry(path, arrays)
        return bool(arrays)

    def _digest(self, row: int) -> str:
        return self._job.pictures[row].digest

    def _encode(self, views: list[View], hardware: Hardware) -> Iterator[tuple[int, int]]:
        done = 0
        yield done, len(views)
        autoencoder = self._model.load_autoencoder(hardware.device)
        # One at a time on a CPU: there the others in a batch would change an image's last bits.
        largest = max(math.prod(self._size(view)) for view in views)
        most = min(max((hardware.free_bytes() or 0) // (2 * _ENCODING_BYTES * largest), 1), 8)
        pictures = ahead(self._pixels, views, THREADS, max(THREADS, 2 * most))
        for _, alike in groupby(views, self._size):
            while group := list(islice(alike, most)):
                pixels = torch.stack(list(islice(pictures, len(group))))
                parts = in_halves_if_needed(partial(_latents, autoencoder, hardware), pixels)
                means, deviations = np.concatenate(parts, 1)
                if not np.isfinite([means, deviations]).all():
                    raise TagloomError(
                        "its VAE gives NaN", "Use a checkpoint with a sound VAE.", self._job.checkpoint.name
                    )
                for view, mean, deviation in zip(group, means, deviations, strict=True):
                    write_entry(self._path(view), {"mean": mean, "deviation": deviation})
                done += len(group)
                yield done, len(views)

    def _size(self, view: View) -> tuple[int, int]:
        return view.framing[:2]

    def _path(self, view: View) -> Path:
        row, _, mirrored = view
        width, height = self._size(view)  # the crop follows from the size
        return self._folder / f"{self._digest(row)}-{width}x{height}{'-mirrored' if mirrored else ''}.safetensors"

    def _mask_path(self, view: View) -> Path:
        name = f"{self._job.pictures[view.row].mask}-{self._path(view._replace(mirrored=False)).name}"
        return cache_folder() / "masks" / f"v{_VERSION}-{self._model.latent_step}" / name

    def _source(self, row: int) -> str:
        path = self._job.captions.dataset.examples[row].path
        _check_unchanged(path, path, self._digest(row))
        return path

    def _pixels(self, view: View) -> torch.Tensor:
        row, framing, mirrored = view
        picture = load_pixels(self._source(row), partial(fit, framing=framing))
        pixels = torch.from_numpy(np.array(picture))
        return pixels.flip(1) if mirrored else pixels

    def _write_mask(self, view: View) -> None:
        row, framing, _ = view
        path = self._source(row)
        _check_unchanged(f"The mask of {path}", mask_file(path), self._job.pictures[row].mask)
        size = framing.width // self._model.latent_step, framing.height // self._model.latent_step
        mask = load_mask(path, partial(fit, framing=framing)).resize(size, Image.Resampling.BOX)
        write_entry(self._mask_path(view), {"mask": np.array(mask)})


def _latents(autoencoder: Autoencoder, hardware: Hardware, pixels: torch.Tensor) -> np.ndarray:
    """The means and the deviations, [2, image, channel, height, width]."""
    with torch.no_grad():
        encoded = autoencoder.encode(pixels.to(hardware.device).permute(0, 3, 1, 2).contiguous() / 127.5 - 1)
    return torch.stack(encoded).contiguous().cpu().numpy()


def _trusted(path: Path) -> Arrays:
    if (arrays := read_entry(path)) is None:
        raise TagloomError(
            "this file of the cache was damaged or removed", "Resume the run, which makes it anew.", path
        )
    return arrays


def _is_unchanged(path: str | None, digest: str) -> bool:
    if not (path and os.path.isfile(path)):
        return not digest
    return file_digest(path) == digest


def _check_unchanged(title: str, path: str | None, digest: str) -> None:
    if not _is_unchanged(path, digest):
        remedy = "Put it back, or resume with data set to where the images are now, or start a new run."
        raise TagloomError("changed or gone since this run began", remedy, title)
