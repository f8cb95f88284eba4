"""Anima behind the family protocol."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...captions.draw import Draw
from ...captions.limit import NO_TOKEN
from ...captions.tokenizer import qwen_tokenizer
from ...settings import TrainSettings
from ...settings.tokenizers import T5_TOKENS
from ...weights.places import Place
from ..checkpoint import Checkpoint
from ..flow.model import FlowModel
from ..flow.spec import too_old_for
from ..flow.t5_tokens import t5_and_second
from ..model import Conditioning
from ..parts.autoencoders import VideoVae
from ..parts.layers import QKV, Compiler
from .blocks import anima_block, anima_forward
from .keys import anima_key

try:
    from diffusers import AnimaTextConditioner, AutoencoderKLQwenImage, CosmosTransformer3DModel
    from transformers import Qwen3Config, Qwen3Model
except ImportError:
    raise too_old_for("Anima") from None

_QWEN_TOKENS = 2048  # it takes far more than T5 only for scripts that T5 cannot read


class Anima(FlowModel):
    vae_class = AutoencoderKLQwenImage
    text_window = 128  # 64 captions

    def __init__(self, checkpoint: Checkpoint, settings: TrainSettings) -> None:
        self.checkpoint = checkpoint
        configs = checkpoint.configs
        self.exported = {"transformer": "net.", "text_conditioner": "net.llm_adapter."}
        self.schedule = {"prediction_type": "flow", "training_shift": 1.0, "sampling_shift": 3.0}
        with torch.device("meta"):
            # `predict` adds the padding mask's channel. diffusers would need torchvision to resize those zeros.
            own = {"in_channels": self.latent_channels + 1, "concat_padding_mask": False}
            self.denoiser = CosmosTransformer3DModel.from_config(configs["transformer"], **own)
            qwen = Qwen3Model(Qwen3Config.from_dict(configs["text_encoder"] | {"use_cache": False}))
            conditioner = AnimaTextConditioner.from_config(configs["text_conditioner"])
        self.denoiser.forward = partial(anima_forward, self.denoiser)
        # Their tables are in no file, so they are made again with data.
        qwen.rotary_emb = type(qwen.rotary_emb)(qwen.config)
        conditioner.rotary_emb = type(conditioner.rotary_emb)(2 * len(conditioner.rotary_emb.inv_freq))
        self.text_encoders = {"text_encoder": qwen, "text_conditioner": conditioner}

    def place(self, part: str, name: str) -> Place:
        if part == "text_encoder":  # transformers' versions differ in whether they keep this outer name
            return Place(f"model.{name}")
        return Place(anima_key(name) if part == "transformer" else name)

    def blocks(self) -> list[nn.Module]:
        return list(self.denoiser.transformer_blocks)

    def block_forward(self, block: nn.Module, compiler: Compiler) -> Callable[..., Any]:
        return partial(compiler(anima_block), block)

    def shared_inputs(self) -> Iterator[tuple[str, Sequence[str]]]:
        for number in range(len(self.blocks())):
            yield f"transformer_blocks.{number}.attn1", QKV
            yield f"transformer_blocks.{number}.attn2", QKV[1:]

    def load_autoencoder(self, device: torch.device) -> VideoVae:
        return VideoVae(self.loaded_vae(device))

    def tokenize(self, draws: Iterable[Draw], ids: Tensor) -> Tensor:
        return t5_and_second(draws, len(ids), qwen_tokenizer(), _QWEN_TOKENS)

    def encode_text(self, tokens: Tensor) -> dict[str, Tensor]:
        lengths = (tokens != NO_TOKEN).sum(2).amax(0).clamp(min=1).tolist()  # one wait for a whole window
        targets, sources = (tokens[:, row, :length] for row, length in enumerate(lengths))
        filled = sources != NO_TOKEN
        # Qwen looks only backwards, so the padding behind a caption needs no mask.
        states = self.text_encoders["text_encoder"](sources.clamp(min=0))[0] * filled[..., None]
        filled[:, 0] = True  # an empty caption is one state of zeros
        states = self.text_encoders["text_conditioner"](states, targets.clamp(min=0), targets != NO_TOKEN, filled)
        return {"states": functional.pad(states, (0, 0, 0, T5_TOKENS + 1 - states.shape[1]))}

    def stand_in_text(self, tokens: Tensor) -> Conditioning:
        return {"states": torch.empty(len(tokens), T5_TOKENS + 1, self.denoiser.config.text_embed_dim)}

    def predict(self, noisy: Tensor, time: Tensor, conditioning: dict[str, Tensor]) -> Tensor:
        frames = functional.pad(noisy, (0, 0, 0, 0, 0, 1))[:, :, None]
        return self.denoiser(frames, time, conditioning["states"].to(noisy.dtype))

    def lora_name(self, path: str) -> str:
        return f"diffusion_model.{anima_key(path)}"

    def metadata(self, lora: bool) -> dict[str, str]:
        return {
            "ss_base_model_version": "anima",
            "modelspec.architecture": "anima/lora" if lora else "anima",
            "modelspec.implementation": "diffusers",
        }
