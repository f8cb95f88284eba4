"""SD 1.x, SD 2.x and SDXL behind the family protocol."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn

from ...captions.draw import Draw
from ...captions.limit import NO_TOKEN
from ...errors import TagloomError
from ...settings import TrainSettings
from ...weights.filling import tensors_digest
from ...weights.listing import Weights, list_weights, within
from ...weights.places import Place
from ..checkpoint import Checkpoint
from ..model import Model, Targets
from ..parts.autoencoders import Vae
from ..parts.clip import Encoder
from ..parts.clip_encoder import ClipEncoder
from ..parts.layers import QKV, Compiler, has_wide_kernel, uncompiled
from .blocks import is_plain_resnet, norm_silu, resnet_block, transformer_block
from .keys import sd_place, unet_key
from .prediction import check_prediction
from .shared_text import SharedText
from .single_file import write_single_file
from .variants import VARIANTS, part_prefix, whole_depth

_SD2_TELLTALE = "up_blocks.3.attentions.2.transformer_blocks.0.norm1.bias"


class StableDiffusion(Model):
    denoiser_part = "unet"
    latent_channels = 4
    text_window = 256
    lora_format = "kohya"

    def __init__(self, checkpoint: Checkpoint, settings: TrainSettings) -> None:
        self.checkpoint = checkpoint
        self.variant = VARIANTS[checkpoint.family]
        self._shared_text: SharedText | None = None
        if not checkpoint.scaled and checkpoint.has_scales():
            cause = "an older Tagloom began this run without this model's 8-bit scales, so it trained on wrong weights"
            raise TagloomError(cause, "Start a new run.", checkpoint.path)
        self.clip_skip = max(settings.clip_skip, self.variant.clip_skip)
        with torch.device("meta"):
            self.denoiser = UNet2DConditionModel.from_config(checkpoint.configs["unet"])
            self.text_encoders = {encoder.part: self._clip(encoder) for encoder in self.variant.encoders}
            self._vae = AutoencoderKL.from_config(checkpoint.configs["vae"])
        self._own_prediction = checkpoint.configs["scheduler"].get("prediction_type") or self._guess_prediction()
        if settings.prediction == "auto":
            prediction = self._own_prediction
        else:
            prediction = settings.prediction
        self.schedule = checkpoint.configs["scheduler"] | {"prediction_type": prediction}
        if settings.zero_terminal_snr is not None:
            self.schedule["rescale_betas_zero_snr"] = settings.zero_terminal_snr
        check_prediction(prediction, settings)
        if prediction == "epsilon":
            self.schedule["rescale_betas_zero_snr"] = False  # pure noise says nothing to a model that predicts noise

    def _clip(self, encoder: Encoder) -> ClipEncoder:
        family = self.checkpoint.family
        config = self.checkpoint.configs[encoder.part]
        return ClipEncoder(encoder, config, whole_depth(family, config) + 1 - self.clip_skip, family != "sdxl")

    def _guess_prediction(self) -> str:
        """SD 2 files carry no marker. One bias is spread wider in the v models; ComfyUI draws the line here too."""
        if self.checkpoint.family == "sd2" and (like := self.denoiser.state_dict().get(_SD2_TELLTALE)) is not None:
            ((_, bias),) = self.read("unet", {_SD2_TELLTALE: like})
            if bias.float().std(unbiased=False) > 0.09:
                return "v_prediction"
        return "epsilon"

    def weights(self, part: str) -> Weights:
        return self.checkpoint.weights(part, part_prefix(self.checkpoint.family, part))

    def place(self, part: str, name: str) -> Place:
        return sd_place(self.checkpoint, part, name)

    def autoencoder_digest(self) -> str:
        tensors = self._vae.state_dict()
        encoder = {name: tensors[name] for name in sorted(tensors) if name.startswith(("encoder.", "quant_conv."))}
        return tensors_digest(str(self._vae.config.scaling_factor), self.read("vae", encoder))

    def load_autoencoder(self, device: torch.device) -> Vae:
        with torch.device("meta"):
            network = AutoencoderKL.from_config(self.checkpoint.configs["vae"])
        self.load(network, "vae", device, torch.float32)  # SDXL's VAE overflows in half precision
        return Vae(network.eval())

    def blocks(self) -> list[nn.Module]:
        return [
            module for module in self.denoiser.modules() if isinstance(module, ResnetBlock2D | BasicTransformerBlock)
        ]

    def block_forward(self, block: nn.Module, compiler: Compiler) -> Callable[..., Any]:
        if isinstance(block, BasicTransformerBlock):
            return partial(compiler(transformer_block), block)
        if is_plain_resnet(block):
            return partial(resnet_block, block, compiler(norm_silu))
        return super().block_forward(block, uncompiled)

    def shared_inputs(self) -> Iterator[tuple[str, Sequence[str]]]:
        return ((f"{path}.attn1", QKV) for path in self._transformer_blocks())

    def share_work(self, allowed: bool) -> None:
        blocks = list(self._transformer_blocks().values())
        if self._shared_text and not allowed:
            self._shared_text.remove()
            self._shared_text = None
        elif allowed and not self._shared_text and SharedText.serves(blocks):
            self._shared_text = SharedText(blocks)

    def quantisable_layers(self) -> list[str]:
        return [path for path in super().quantisable_layers() if ".transformer_blocks." in path]

    def _transformer_blocks(self) -> dict[str, nn.Module]:
        return {
            path: block for path, block in self.denoiser.named_modules() if isinstance(block, BasicTransformerBlock)
        }

    def tokenize(self, draws: Iterable[Draw], ids: Tensor) -> Tensor:
        return ids

    def encode_text(self, tokens: Tensor) -> dict[str, Tensor]:
        states, pooled = zip(*(encoder(tokens) for encoder in self.text_encoders.values()), strict=True)
        conditioning = {"states": torch.cat(states, dim=-1)}
        if pooled[-1] is not None:
            conditioning["pooled"] = pooled[-1]
        if (chunks := tokens.shape[1]) > 1:
            # Hosts encode only the chunks that a prompt fills. Hiding the others does the same at a fixed shape.
            used = (tokens[:, :, 0] != NO_TOKEN) | (torch.arange(chunks, device=tokens.device) == 0)
            conditioning["mask"] = used[:, :, None].expand(-1, -1, states[0].shape[1] // chunks).flatten(1)
        return conditioning

    def predict(self, noisy: Tensor, time: Tensor, conditioning: dict[str, Tensor]) -> Tensor:
        added = None
        if "pooled" in conditioning:
            added = {"text_embeds": conditioning["pooled"], "time_ids": conditioning["geometry"]}
        states = conditioning["states"].to(noisy.dtype)
        if self._shared_text:
            self._shared_text.project(states)
        return self.denoiser(
            noisy,
            time,
            states,
            encoder_attention_mask=conditioning.get("mask"),
            added_cond_kwargs=added,
            return_dict=False,
        )[0]

    def lora_targets(self, text: bool, convolutions: bool = False, every_layer: bool = False) -> Targets:
        """kohya's choice of layers, and its names."""
        if convolutions:
            within = [".attentions.", ".resnets.", "samplers."]
        else:
            within = [".attentions."]
        paths = _layers(self.denoiser, *([""] if every_layer else within))
        if not convolutions:
            paths = [path for path in paths if not has_wide_kernel(self.denoiser.get_submodule(path))]
        targets = self._unet_targets(paths)
        for encoder in self.variant.encoders if text else ():
            network = self.text_encoders[encoder.part]
            for path in _layers(network, ".layers."):
                targets[f"{encoder.lora_prefix}.{path}".replace(".", "_")] = (network, path)
        return targets

    def norm_targets(self) -> Targets:
        norms = (
            path for path, layer in self.denoiser.named_modules() if isinstance(layer, nn.LayerNorm | nn.GroupNorm)
        )
        return self._unet_targets(path for path in norms if ".attentions." in path or ".resnets." in path)

    def _unet_targets(self, paths: Iterable[str]) -> Targets:
        """Under single-file names for SDXL, and diffusers' for the others."""
        targets: Targets = {}
        for path in paths:
            name = path
            if self.checkpoint.family == "sdxl":
                name = unet_key(self.checkpoint.configs["unet"], path)
            targets[f"lora_unet.{name}".replace(".", "_")] = (self.denoiser, path)
        return targets

    def metadata(self, lora: bool) -> dict[str, str]:
        family = self.checkpoint.family
        v = self.schedule["prediction_type"] == "v_prediction"
        if family == "sd2" and v:
            architecture = "stable-diffusion-v2-768-v"
        else:
            architecture = self.variant.spec_name
        version = self.variant.kohya_name
        return {
            "ss_base_model_version": f"{version}_v" if v and family != "sdxl" else version,
            "ss_v2": str(family == "sd2"),
            "ss_v_parameterization": str(v),
            "ss_zero_terminal_snr": str(self.schedule.get("rescale_betas_zero_snr", False)),
            "ss_clip_skip": str(self.clip_skip),
            "modelspec.architecture": f"{architecture}/lora" if lora else architecture,
            "modelspec.implementation": "https://github.com/Stability-AI/generative-models",
            "modelspec.prediction_type": "v" if v else "epsilon",
        }

    def export(
        self,
        path: Path,
        trained: dict[str, dict[str, Tensor]],
        metadata: dict[str, str],
        dtype: torch.dtype | None = None,
    ) -> None:
        prediction = self.schedule["prediction_type"]
        markers = None
        own = bool(self.checkpoint.configs["scheduler"].get("rescale_betas_zero_snr"))
        zero = bool(self.schedule.get("rescale_betas_zero_snr"))
        if (prediction, zero) != (self._own_prediction, own) or Path(self.checkpoint.path).is_dir():
            wanted = {"v_pred": prediction == "v_prediction", "ztsnr": zero}
            markers = {marker for marker, present in wanted.items() if present}
        trained = {part.replace("denoiser", "unet"): weights for part, weights in trained.items()}
        write_single_file(self.checkpoint, trained, markers, path, metadata, dtype)

    def exported_weights(self, path: Path, part: str) -> Weights:
        return within(list_weights(path), part_prefix(self.checkpoint.family, part))


def _layers(network: nn.Module, *within: str) -> list[str]:
    layers = (path for path, layer in network.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d))
    return [path for path in layers if any(part in path for part in within)]
