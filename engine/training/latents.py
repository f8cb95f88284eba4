"""The latent cache. A file's name holds all that its content depends on, so it cannot go stale."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

from ..dataset.buckets import fit
from ..dataset.images import file_digest, load_pixels
from ..dataset.survey import THREADS
from ..errors import TagloomError
from ..files import cache_folder, publishing
from ..models.family import Model
from ..runs.run import Job
from .ahead import ahead

_VERSION = 1  # raise it when the same file would give other pixels


class LatentCache:
    def __init__(self, job: Job, model: Model) -> None:
        self._job, self._model = job, model
        self._folder = cache_folder() / "latents" / f"v{_VERSION}-{model.autoencoder_digest()}"

    def _path(self, row: int) -> Path:
        framing = self._job.framings[row]  # the crop follows from the size
        return self._folder / f"{self._job.pictures[row].digest}-{framing.width}x{framing.height}.safetensors"

    def read(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        stored = load_file(self._path(row))
        return stored["mean"], stored["deviation"]

    def fill(self, device: torch.device) -> Iterator[tuple[int, int]]:
        """Encode what is missing, yielding how many of how many are done. With nothing missing, no VAE loads."""
        rows = {self._path(row): row for row in range(len(self._job.pictures))}
        missing = [row for path, row in rows.items() if not path.exists()]
        if not missing:
            return
        yield 0, len(missing)
        autoencoder = self._model.load_autoencoder(device)
        for done, (row, pixels) in enumerate(
            zip(missing, ahead(self._pixels, missing, THREADS, THREADS), strict=True), 1
        ):
            with torch.no_grad():
                encoded = autoencoder.encode(pixels.to(device).permute(2, 0, 1)[None].contiguous() / 127.5 - 1)
            mean, deviation = (tensor[0].contiguous().cpu().numpy() for tensor in encoded)
            if not np.isfinite([mean, deviation]).all():
                raise TagloomError(
                    f"{self._job.checkpoint.path}: its VAE gives NaN. Use a checkpoint with a sound VAE."
                )
            with publishing(self._path(row)) as scratch:
                save_file({"mean": mean, "deviation": deviation}, scratch)
            yield done, len(missing)

    def _pixels(self, row: int) -> torch.Tensor:
        path = self._job.captions.dataset.examples[row].path
        if not Path(path).is_file() or file_digest(path) != self._job.pictures[row].digest:
            raise TagloomError(f"{path}: changed or gone since this run began. Put it back, or start a new run.")
        return torch.from_numpy(np.array(fit(load_pixels(path), self._job.framings[row])))
