"""A family, an adapter, an optimizer, a storage and a condition that the engine knows nothing of."""

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

from tagloom.engine.families.checkpoint import Checkpoint
from tagloom.engine.families.model import Model
from tagloom.engine.families.spec import FamilySpec
from tagloom.engine.training.adapters.flat import AdaptedLayer, FlatAdapter, TensorKind
from tagloom.engine.training.conditions import Condition
from tagloom.engine.weights.places import Place
from tagloom.engine.weights.storage import Storage


class PaintSpec(FamilySpec):
    """Two layers that paint from the mean of a caption's embeddings."""

    name = "paint"
    title = "Paint"
    model = "made_up:Paint"
    tokenizer = "clip"

    def describe_file(self, path, shapes, metadata):
        if "brush.weight" not in shapes:
            return None
        return Checkpoint(str(path), path.name, self.name, 64, 1, {})

    def owns_folder(self, path):
        return False

    def describe_folder(self, path, name):
        raise NotImplementedError

    def parts(self, checkpoint):
        return {}


def paint_network():
    return nn.ModuleDict({"words": nn.Embedding(64, 3), "brush": nn.Linear(3, 16), "canvas": nn.Linear(16, 3)})


class Pooling:
    def encode(self, pixels):
        mean = functional.avg_pool2d(pixels, 8)
        return mean, torch.zeros_like(mean)

    def decode(self, latents, tile):
        return functional.interpolate(latents, scale_factor=8)


class Paint(Model):
    denoiser_part = "painter"
    latent_channels = 3
    text_window = 1
    lora_format = "kohya"

    def __init__(self, checkpoint, settings):
        self.checkpoint = checkpoint
        self.schedule = {"prediction_type": "flow", "training_shift": 1.0, "sampling_shift": 1.0}
        self.text_encoders = {}
        with torch.device("meta"):
            self.denoiser = paint_network()

    def place(self, part, name):
        return Place(name)

    def autoencoder_digest(self):
        return "0" * 16

    def load_autoencoder(self, device):
        return Pooling()

    def blocks(self):
        return [self.denoiser["brush"], self.denoiser["canvas"]]

    def tokenize(self, draws, ids):
        return ids

    def encode_text(self, tokens):
        return {"states": self.denoiser["words"](tokens % 64).mean((1, 2))}

    def predict(self, noisy, time, conditioning):
        pixels = noisy.movedim(1, -1) + conditioning["states"][:, None, None]
        painted = self.denoiser["canvas"](self.denoiser["brush"](pixels).tanh()).movedim(-1, 1)
        return painted + conditioning.get("answer", 0)

    def lora_targets(self, text, convolutions=False, every_layer=False):
        return {name: (self.denoiser, name) for name in ("brush", "canvas")}

    def metadata(self, lora):
        return {"modelspec.architecture": "paint"}

    def export(self, path, trained, metadata, dtype=None):
        save_file(trained["denoiser"], path, metadata)


class GainLayer(AdaptedLayer):
    def forward(self, x):
        output = self.base(x)
        return output * (self.gain if isinstance(self.base, nn.Linear) else self.gain[:, None, None])


class Gains(FlatAdapter):
    """It scales each output of a layer."""

    def kinds(self):
        return [TensorKind("gain", "gain", decays=False, neutral=1)]

    def wrap(self, base, parts):
        return GainLayer(base, parts)

    def start_values(self, layer, random):
        return {"gain": torch.ones(len(layer.base.weight))}

    def file_tensors(self):
        return {name: weight.detach().clone() for name, weight in self.parameters.items()}


class SignDescent(torch.optim.Optimizer):
    def __init__(self, groups, boost):
        super().__init__(groups, {"lr": 0.0})
        self.boost = boost

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight -= self.boost * group["lr"] * weight.grad.sign()


class Nibbles(Storage):
    """Two weights in a byte, so that the packed tensor has another shape."""

    bits = 4
    note = "The frozen weights are held in nibbles."

    def __init__(self, wanted):
        self.wanted = wanted

    def is_wanted(self, settings):
        return self.wanted

    def quantise(self, weight):
        scales = weight.abs().amax(1, keepdim=True) / 7
        levels = ((weight / scales).round() + 8).to(torch.uint8)
        return 16 * levels[:, ::2] + levels[:, 1::2], scales

    def dequantise(self, packed, scales):
        levels = torch.stack([packed // 16, packed % 16], 2).flatten(1)
        return (levels.to(scales.dtype) - 8) * scales


# The flow objective's target, which Paint adds to its prediction.
ANSWER = Condition(lambda image, _: np.float32(image.noise - image.latents), is_spatial=True)
