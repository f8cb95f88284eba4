"""The latent cache. A file's name holds all that its content depends on, so it cannot go stale."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

from ..ahead import ahead
from ..dataset.buckets import fit
from ..dataset.images import file_digest, load_pixels
from ..dataset.survey import THREADS
from ..errors import TagloomError
from ..files import cache_folder, publishing
from ..models.family import Model
from ..runs.run import Job

View = tuple[int, bool]  # an example's row, and whether it is mirrored
_VERSION = 1  # raise it when the same file would give other pixels


class LatentCache:
    def __init__(self, job: Job, model: Model) -> None:
        self._job, self._model = job, model
        self._folder = cache_folder() / "latents" / f"v{_VERSION}-{model.autoencoder_digest()}"

    def _path(self, view: View) -> Path:
        row, mirrored = view
        picture, framing = self._job.pictures[row], self._job.framings[row]  # the crop follows from the size
        return self._folder / f"{picture.digest}-{framing.width}x{framing.height}{'-mirrored' * mirrored}.safetensors"

    def read(self, view: View) -> tuple[np.ndarray, np.ndarray]:
        stored = load_file(self._path(view))
        return stored["mean"], stored["deviation"]

    def fill(self, device: torch.device) -> Iterator[tuple[int, int]]:
        """Encode what is missing, yielding how many of how many are done. With nothing missing, no VAE loads."""
        chances = [example.flip_p for example in self._job.captions.dataset.examples]
        views = [(row, mirrored) for row, p in enumerate(chances) for mirrored in {p == 1, p > 0}]
        missing = [view for path, view in {self._path(view): view for view in views}.items() if not path.exists()]
        if not missing:
            return
        yield 0, len(missing)
        autoencoder = self._model.load_autoencoder(device)
        for done, (view, pixels) in enumerate(
            zip(missing, ahead(self._pixels, missing, THREADS, THREADS), strict=True), 1
        ):
            with torch.no_grad():
                encoded = autoencoder.encode(pixels.to(device).permute(2, 0, 1)[None].contiguous() / 127.5 - 1)
            mean, deviation = (tensor[0].contiguous().cpu().numpy() for tensor in encoded)
            if not np.isfinite([mean, deviation]).all():
                raise TagloomError(
                    f"{self._job.checkpoint.path}: its VAE gives NaN. Use a checkpoint with a sound VAE."
                )
            with publishing(self._path(view)) as scratch:
                save_file({"mean": mean, "deviation": deviation}, scratch)
            yield done, len(missing)

    def _pixels(self, view: View) -> torch.Tensor:
        row, mirrored = view
        path = self._job.captions.dataset.examples[row].path
        if not Path(path).is_file() or file_digest(path) != self._job.pictures[row].digest:
            raise TagloomError(f"{path}: changed or gone since this run began. Put it back, or start a new run.")
        pixels = torch.from_numpy(np.array(fit(load_pixels(path), self._job.framings[row])))
        return pixels.flip(1) if mirrored else pixels
