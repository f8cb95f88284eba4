"""What FLUX.1 and Anima share: parts in folders or separate files, frozen text encoders and peft's LoRA format."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor, nn

from ...captions.draw import Draw
from ...captions.limit import NO_TOKEN
from ...captions.tokenizer import T5_END, t5_tokenizer
from ...errors import TagloomError, blaming
from ...settings.captions import T5_TOKENS
from ...weights.reading import read_weight
from ..checkpoint import Checkpoint, Config
from ..filling import fill, tensors_digest
from ..lora_file import ALPHA, DOWN, UP, bare_layer, split_key
from .keys import Place
from .layout import check_precision


class FlowModel:
    latent_channels, latent_step, lora_format = 16, 8, "peft"
    checkpoint: Checkpoint
    denoiser: Any
    vae_class: Any
    text_encoders: Mapping[str, nn.Module]
    schedule: Config
    exported: Mapping[str, str]  # the parts in a model file, with their prefixes

    def place(self, part: str, name: str) -> Place:
        raise NotImplementedError

    def blocks(self) -> list[nn.Module]:
        raise NotImplementedError

    def lora_name(self, path: str) -> str:
        """Of the denoiser's layer at that path, in the files that Tagloom writes."""
        raise NotImplementedError

    def second_tokenizer(self) -> tuple[Tokenizer, int]:
        """Beside T5's, with the most tokens that its encoder is given."""
        raise NotImplementedError

    def new_vae(self) -> nn.Module:
        with torch.device("meta"):
            return self.vae_class.from_config(self.checkpoint.configs["vae"])

    def tokenize(self, draws: Iterable[Draw], ids: Tensor) -> Tensor:
        """T5's ids with their end marker, and the second tokenizer's: both of the whole caption."""
        second, most = self.second_tokenizer()
        tokens = torch.full((len(ids), 2, max(most, T5_TOKENS + 1)), NO_TOKEN)
        for rows, draw in zip(tokens, draws, strict=True):
            found = [*t5_tokenizer().encode(draw.caption).ids, T5_END], second.encode(draw.caption).ids[:most]
            for row, values in zip(rows, found, strict=True):
                row[: len(values)] = torch.tensor(values)
        return tokens

    def load_denoiser(self, device: torch.device, dtype: torch.dtype, eight_bit: bool = False) -> None:
        check_precision(dtype == torch.float16)
        self._fill(self.denoiser, "transformer", device, dtype, self._block_layers() if eight_bit else ())

    def load_text_encoders(self, device: torch.device, dtype: torch.dtype) -> None:
        for part, encoder in self.text_encoders.items():
            self._fill(encoder, part, device, dtype)

    def autoencoder_digest(self) -> str:
        expected = {
            name: t for name, t in sorted(self.new_vae().state_dict().items()) if not name.startswith("decoder.")
        }
        numbers = {name: self.checkpoint.configs["vae"].get(name) for name in ("scaling_factor", "shift_factor")}
        return tensors_digest(str(numbers), self.read("vae", expected))

    def loaded_vae(self, device: torch.device) -> Any:
        self._fill(network := self.new_vae(), "vae", device, torch.float32)
        return network

    def fuse_projections(self) -> None:
        """These models are bound by arithmetic, not by launching kernels."""

    def export(self, path: Path, trained: dict[str, dict[str, Tensor]], metadata: dict[str, str]) -> None:
        """The diffusion model alone, under its original names, in bf16."""
        parts = {part: encoder.state_dict() for part, encoder in self.text_encoders.items()} | {
            "transformer": trained["denoiser"]
        }
        stacks: dict[str, dict[int, Tensor]] = {}
        for part, prefix in self.exported.items():
            for name, tensor in parts[part].items():
                place, tensor = self.place(part, name), tensor.to("cpu", torch.bfloat16)
                stacks.setdefault(prefix + place.key, {})[place.start or 0] = _swapped(tensor, place)
        save_file(
            {key: torch.cat([t for _, t in sorted(stacks.pop(key).items())]) for key in list(stacks)}, path, metadata
        )

    def read(self, part: str, expected: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Each under its name in diffusers, or else from its place in the original layout."""
        weights = self.checkpoint.weights(part)
        for name, like in expected.items():
            place = Place(name) if name in weights else self.place(part, name)
            if place.key not in weights:
                remedy = "Use a complete file of the usual layout."
                raise TagloomError(f"the {part} lacks {place.key}", remedy, self.checkpoint.source(part))
            rows = None if place.start is None else range(place.start, place.start + len(like))
            yield name, _swapped(read_weight(weights[place.key], rows), place)

    def _fill(
        self, network: nn.Module, part: str, device: torch.device, dtype: torch.dtype, narrow: Iterable[str] = ()
    ) -> None:
        named = self.read(part, network.state_dict())
        with blaming(self.checkpoint.source(part)):
            fill(network, named, device, dtype, set(narrow))

    def _block_layers(self) -> list[str]:
        inner = {layer for block in self.blocks() for layer in block.modules() if isinstance(layer, nn.Linear)}
        return [path for path, layer in self.denoiser.named_modules() if layer in inner]

    def lora_targets(self, text: bool, convolutions: bool = False) -> dict[str, tuple[nn.Module, str]]:
        """The blocks' attention and feed-forward layers, and whichever others the initial LoRA adapts."""
        paths = [path for path in self._block_layers() if ".norm" not in path]
        layers = self._lora_layers
        paths += [path for name in self.checkpoint.extra_lora_layers for path, _, _ in layers.get(name, ())]
        return {self.lora_name(path): (self.denoiser, path) for path in paths}

    def renamed_lora(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Layers that the original stacks into one share its down factor, and each takes its rows of the up factor."""
        renamed = {}
        for key, tensor in tensors.items():
            layer, kind = split_key(key)
            stack = self._lora_layers.get(bare_layer(layer), [])
            if not stack or (kind == UP and len(tensor) != sum(outputs for _, _, outputs in stack)):
                raise TagloomError(f"its layer {layer} does not fit this model", "Use the model it was trained on.")
            for path, place, outputs in stack:
                start = place.start or 0
                own = tensor if kind in (DOWN, ALPHA) else _swapped(tensor[start : start + outputs], place)
                renamed[f"{self.lora_name(path)}.{kind}"] = own
        return renamed

    @cached_property
    def _lora_layers(self) -> dict[str, list[tuple[str, Place, int]]]:
        """For each bare name that a LoRA may use, the path, place and outputs of the linear layers that it means."""
        layers: dict[str, list[tuple[str, Place, int]]] = {}
        for path, layer in self.denoiser.named_modules():
            if isinstance(layer, nn.Linear):
                place = self.place("transformer", f"{path}.weight")
                original = bare_layer(place.key.removesuffix(".weight"))
                layers.setdefault(original, []).append((path, place, layer.out_features))
                layers[bare_layer(path)] = [(path, Place(path), layer.out_features)]
        return layers


def _swapped(tensor: Tensor, place: Place) -> Tensor:
    return torch.cat(tensor.chunk(2)[::-1]) if place.swapped else tensor
