"""A transformer with its parts in folders or separate files, frozen text encoders and peft's LoRA format."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import TagloomError
from ...weights.filling import tensors_digest
from ...weights.key_map import turned
from ...weights.listing import Weights, list_weights, within
from ...weights.lora_file import MAGNITUDE, UP, bare_layer, split_key
from ...weights.places import Place
from ...weights.writing import pending_in_original_layout, pending_tensors, write_tensors
from ..model import Model, Targets
from ..parts.autoencoders import read_wan_vae
from ..parts.fp16 import compute_in_fp32
from ..parts.qwen import WAN_TELLTALE


class FlowModel(Model):
    denoiser_part = "transformer"
    latent_channels = 16
    lora_format = "peft"
    vae_class: Any
    exported: Mapping[str, str]  # the parts in a model file, with their prefixes

    @abstractmethod
    def lora_name(self, path: str) -> str:
        """Of the denoiser's layer at that path, in the files that Tagloom writes."""

    def is_usual_layer(self, path: str) -> bool:
        """Among the blocks' linear layers, whether a LoRA adapts it by default."""
        return ".norm" not in path

    def new_vae(self) -> nn.Module:
        with torch.device("meta"):
            return self.vae_class.from_config(self.checkpoint.configs["vae"])

    def load_text_encoders(self, device: torch.device, dtype: torch.dtype) -> None:
        """T5 and Qwen overflow in fp16, so they then compute in fp32."""
        if dtype != torch.float16:
            super().load_text_encoders(device, dtype)
            return
        # Any card can widen bf16. In fp16 it would not do: T5 casts its largest values to the type of its weights.
        super().load_text_encoders(device, torch.bfloat16)
        for encoder in self.text_encoders.values():
            compute_in_fp32(encoder)
        self.text_window = type(self).text_window // 2  # each caption takes twice the memory

    def autoencoder_digest(self) -> str:
        tensors = self.new_vae().state_dict()
        encoder = {name: tensors[name] for name in sorted(tensors) if not name.startswith("decoder.")}
        numbers = {name: self.checkpoint.configs["vae"].get(name) for name in ("scaling_factor", "shift_factor")}
        return tensors_digest(str(numbers), self.read("vae", encoder))

    def read(
        self, part: str, expected: Mapping[str, Tensor], weights: Weights | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        if part == "vae" and WAN_TELLTALE in self.weights(part):
            return read_wan_vae(self.weights(part), expected, self.checkpoint.source(part))
        return super().read(part, expected, weights)

    def loaded_vae(self, device: torch.device) -> Any:
        network = self.new_vae()
        self.load(network, "vae", device, torch.float32)
        return network

    def export(
        self,
        path: Path,
        trained: dict[str, dict[str, Tensor]],
        metadata: dict[str, str],
        dtype: torch.dtype | None = None,
    ) -> None:
        """The diffusion model alone, under its original names, in bf16 unless told otherwise."""
        tensors = {}
        for part, prefix in self.exported.items():
            if part == self.denoiser_part:
                named = trained["denoiser"]
            else:
                named = self.text_encoders[part].state_dict()
            for key, tensor in pending_in_original_layout(pending_tensors(named), partial(self.place, part)).items():
                tensors[prefix + key] = tensor.to(dtype or torch.bfloat16)
        write_tensors(tensors, path, metadata)

    def exported_weights(self, path: Path, part: str) -> Weights:
        return within(list_weights(path), self.exported[part])

    def lora_targets(self, text: bool, convolutions: bool = False, every_layer: bool = False) -> Targets:
        """The blocks' attention and feed-forward layers, and whichever others the initial LoRA adapts."""
        paths = [path for path in self.quantisable_layers() if self.is_usual_layer(path)]
        if every_layer:
            paths = [path for path, layer in self.denoiser.named_modules() if isinstance(layer, nn.Linear)]
        layers = self._lora_layers
        paths += [path for name in self.checkpoint.extra_lora_layers for path, _, _ in layers.get(name, ())]
        return {self.lora_name(path): (self.denoiser, path) for path in paths}

    def renamed_lora(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Layers that the original stacks into one share its down factor, and each takes its rows of the up factor."""
        renamed = {}
        for key, tensor in tensors.items():
            layer, kind = split_key(key)
            stack = self._lora_layers.get(bare_layer(layer), [])
            rows = sum(outputs for _, _, outputs in stack)
            if not stack or (kind == UP and len(tensor) != rows):
                raise TagloomError(f"its layer {layer} does not fit this model", "Use the model it was trained on.")
            if kind == MAGNITUDE and stack[1:]:
                raise TagloomError(f"its DoRA of {layer} spans layers that Tagloom trains apart", "Use a plain LoRA.")
            for path, place, outputs in stack:
                start = place.start or 0
                if kind != UP:
                    own = tensor
                else:
                    own = turned(tensor[start : start + outputs], place)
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
