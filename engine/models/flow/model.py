"""What FLUX.1 and Anima share: parts in folders or separate files, frozen text encoders and peft's LoRA format."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor, nn

from ...captions.draw import Draw
from ...captions.limit import NO_TOKEN
from ...captions.tokenizer import T5_END, t5_tokenizer
from ...errors import TagloomError, blaming
from ...settings.captions import T5_TOKENS
from ..checkpoint import Checkpoint, Config, weight_files
from ..filling import fill, tensors_digest


class Place(NamedTuple):
    """Where a tensor lies in a file of the original layout."""

    key: str
    start: int = 0  # its first row, where several are stacked under one key
    swapped: bool = False  # its two halves change places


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
        if dtype == torch.float16:
            raise TagloomError(
                "This model overflows in fp16", "Use a card with bf16 (RTX 30 or later), or precision fp32."
            )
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
                stacks.setdefault(prefix + place.key, {})[place.start] = _swapped(tensor, place)
        save_file(
            {key: torch.cat([t for _, t in sorted(stacks.pop(key).items())]) for key in list(stacks)}, path, metadata
        )

    def read(self, part: str, expected: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        file, prefix = self.checkpoint.places.get(part, (None, ""))
        with ExitStack() as stack:
            paths = [Path(file)] if file else weight_files(Path(self.checkpoint.path, part))
            opened = [stack.enter_context(safe_open(str(path), "pt")) for path in paths]
            holders = {key: handle for handle in opened for key in handle.keys()}  # noqa: SIM118
            for name, like in expected.items():
                place = self.place(part, name) if file else Place(self.folder_key(part, name, holders))
                if (key := prefix + place.key) not in holders:
                    raise TagloomError(f"lacks {key}", "Use a complete file of the usual layout.", file or paths[0])
                tensor = holders[key].get_tensor(key)
                if not tensor.is_floating_point():
                    raise TagloomError("its weights are packed", "Use its bf16, fp16 or fp8 version.", file or paths[0])
                tensor = tensor[place.start : place.start + len(like)]
                for scale in (key.removesuffix("weight") + ending for ending in ("scale_weight", "weight_scale")):
                    if scale in holders:  # ComfyUI's scaled fp8
                        tensor = tensor.float() * holders[scale].get_tensor(scale)
                yield name, _swapped(tensor, place)

    def folder_key(self, part: str, name: str, keys: Mapping[str, Any]) -> str:
        """transformers' versions differ in whether they keep a model's outer name."""
        return next((key for key in (name, name.removeprefix("text_model."), f"model.{name}") if key in keys), name)

    def _fill(
        self, network: nn.Module, part: str, device: torch.device, dtype: torch.dtype, narrow: Iterable[str] = ()
    ) -> None:
        named = self.read(part, network.state_dict())
        with blaming(self.checkpoint.places.get(part, [self.checkpoint.path])[0]):
            fill(network, named, device, dtype, set(narrow))

    def _block_layers(self) -> list[str]:
        inner = {layer for block in self.blocks() for layer in block.modules() if isinstance(layer, nn.Linear)}
        return [path for path, layer in self.denoiser.named_modules() if layer in inner]

    def adapted_layers(self) -> list[str]:
        """The blocks' attention and feed-forward layers."""
        return [path for path in self._block_layers() if ".norm" not in path]


def _swapped(tensor: Tensor, place: Place) -> Tensor:
    return torch.cat(tensor.chunk(2)[::-1]) if place.swapped else tensor
