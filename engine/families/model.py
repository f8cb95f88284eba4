"""What training needs from a model family. The loop sees a model only through this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from diffusers import ModelMixin
from torch import Tensor, nn

from ..captions.draw import Draw
from ..errors import TagloomError, blaming
from ..weights.filling import fill
from ..weights.key_map import MissingWeight, read_mapped
from ..weights.listing import Weights, list_weights
from ..weights.places import Place
from ..weights.storage import Storage
from .checkpoint import Checkpoint, Config
from .parts.layers import Compiler, Fused, fuse, uncompiled

Conditioning = dict[str, Tensor]
Targets = dict[str, tuple[nn.Module, str]]  # for each name in a LoRA file, the network and path of its layer


class Autoencoder(Protocol):
    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """From [batch, 3, height, width] in -1..1 to the latents' mean and deviation, scaled for the denoiser."""

    def decode(self, latents: Tensor, tile: int) -> Tensor:
        """Back to pixels, at most `tile` pixels a side at a time."""


class Model(ABC):
    """It is built from a checkpoint and the settings, with its networks on the meta device: no weights are read yet."""

    checkpoint: Checkpoint
    denoiser: ModelMixin
    denoiser_part: str  # its name in the checkpoint
    text_encoders: Mapping[str, nn.Module]
    schedule: Config  # its prediction_type chooses the objective, which reads the rest
    latent_channels: int
    latent_step = 8  # pixels to a latent's side
    text_window: int  # rows of tokens that a GPU encodes at once
    takes_cfg = True  # whether its samples are drawn with classifier-free guidance
    lora_format: str  # kohya or peft
    like: Tensor  # empty, on the device and of the type that the loaded denoiser computes with

    @abstractmethod
    def place(self, part: str, name: str) -> Place:
        """Its key map."""

    @abstractmethod
    def autoencoder_digest(self) -> str:
        """Changes whenever the latents would."""

    @abstractmethod
    def load_autoencoder(self, device: torch.device) -> Autoencoder: ...

    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """The denoiser's repeated parts, each of which can be checkpointed or compiled."""

    @abstractmethod
    def tokenize(self, draws: Iterable[Draw], ids: Tensor) -> Tensor:
        """[batch, rows, token], for `encode_text`. `ids` are the draws in the checkpoint's tokenizer, in chunks."""

    @abstractmethod
    def encode_text(self, tokens: Tensor) -> Conditioning:
        """With the entry `guidance`, the model is distilled: samples set that in place of CFG."""

    @abstractmethod
    def predict(self, noisy: Tensor, time: Tensor, conditioning: Conditioning) -> Tensor:
        """`conditioning` holds what `encode_text` gave, and the conditions of training/conditions.py."""

    @abstractmethod
    def lora_targets(self, text: bool, convolutions: bool = False, every_layer: bool = False) -> Targets:
        """It is asked before any projections are fused."""

    @abstractmethod
    def metadata(self, lora: bool) -> dict[str, str]:
        """What tells hosts which family a file belongs to."""

    @abstractmethod
    def export(
        self,
        path: Path,
        trained: dict[str, dict[str, Tensor]],
        metadata: dict[str, str],
        dtype: torch.dtype | None = None,
    ) -> None:
        """Write a file that the hosts load. `trained` holds the weights of "denoiser" and of any text encoder."""

    def exported_weights(self, path: Path, part: str) -> Weights:
        """Those of one part, in a file that `export` wrote."""
        return list_weights(path)

    def stand_in_text(self, tokens: Tensor) -> Conditioning:
        """The shapes that `encode_text` gives, for planning. It is called with meta as the default device."""
        return self.encode_text(tokens)

    def text_length(self, tokens: Tensor) -> int | None:
        """How many of the text's `states` these captions need, where its `mask` hides the rest. Else None."""
        return None

    def block_forward(self, block: nn.Module, compiler: Compiler) -> Callable[..., Any]:
        """What runs that block. `compiler` is for the functions that are worth compiling."""
        return partial(compiler(type(block).forward), block)

    def norm_targets(self) -> Targets:
        """The normalisation layers that can be adapted."""
        return {}

    def shared_inputs(self) -> Iterator[tuple[str, Sequence[str]]]:
        """The paths of modules, each with the names of its layers that read the same input."""
        return iter(())

    def fuse_projections(self, adapted: Container[str] | None = None) -> Fused:
        """Merge such layers where all are `adapted`. After it the denoiser can be adapted, but not exported."""
        fused: Fused = {}
        for path, names in list(self.shared_inputs()):
            if adapted is None or all(f"{path}.{name}" in adapted for name in names):
                fused |= fuse(self.denoiser, path, names)
        return fused

    def share_work(self, allowed: bool) -> None:  # noqa: B027
        """Do once, ahead of the blocks, what all of them would do alike. It needs their weights on the card."""

    def renamed_lora(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """A LoRA file's tensors under the names of `lora_targets`, whichever trainer wrote it."""
        return tensors

    def quantisable_layers(self) -> list[str]:
        """The paths of the denoiser's layers that a `Storage` may hold."""
        inner = {layer for block in self.blocks() for layer in block.modules() if isinstance(layer, nn.Linear)}
        return [path for path, layer in self.denoiser.named_modules() if layer in inner]

    def load_denoiser(
        self, device: torch.device, dtype: torch.dtype, storage: Storage | None = None, swapped: Collection[int] = ()
    ) -> None:
        """Fill it with frozen weights. The matrices of the `swapped` blocks stay in RAM."""
        self.like = torch.empty(0, device=device, dtype=dtype)
        paths = {module: path for path, module in self.denoiser.named_modules()}
        in_ram = tuple(f"{paths[block]}." for number, block in enumerate(self.blocks()) if number in swapped)
        storages = dict.fromkeys(self.quantisable_layers(), storage) if storage else {}
        self.load(self.denoiser, self.denoiser_part, device, dtype, storages=storages, in_ram=in_ram)
        for block in self.blocks():
            block.forward = self.block_forward(block, uncompiled)

    def load_text_encoders(self, device: torch.device, dtype: torch.dtype) -> None:
        for part, encoder in self.text_encoders.items():
            self.load(encoder, part, device, dtype)

    def load(self, network: nn.Module, part: str, device: torch.device, dtype: torch.dtype, **options: Any) -> None:
        """On the meta device it reads nothing. `options` are those of `fill`."""
        expected = network.state_dict()
        if device.type == "meta":
            named = iter(expected.items())
        else:
            named = self.read(part, expected)
        with blaming(self.checkpoint.source(part)):
            fill(network, named, device, dtype, **options)

    def read(
        self, part: str, expected: Mapping[str, Tensor], weights: Weights | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """From the checkpoint, unless other `weights` are given."""
        try:
            if weights is None:
                weights = self.weights(part)
            yield from read_mapped(weights, expected, partial(self.place, part))
        except MissingWeight as missing:
            remedy = "Use a complete file of the usual layout."
            raise TagloomError(f"the {part} lacks {missing.args[0]}", remedy, self.checkpoint.source(part)) from None

    def weights(self, part: str) -> Weights:
        return self.checkpoint.weights(part)
