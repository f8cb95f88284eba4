"""Taggers in the WD taggers' formats, and photographs to tag. The real ones cannot be downloaded everywhere."""

import csv
import json

import numpy as np
from onnx import TensorProto, helper, numpy_helper, save
from PIL import Image
from skimage import data as photographs

LABELS = [("general", 9), ("blue_theme", 0), ("green_theme", 0), ("red_theme", 0), ("^_^", 0), ("ganyu_(genshin)", 4)]


def write_labels(path, labels):
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = ([number, name, category, 1] for number, (name, category) in enumerate(labels))
        csv.writer(file).writerows([["tag_id", "name", "category", "count"], *rows])


def write_colour_tagger(folder):
    """ONNX, from BGR in 0..255. A theme is likely as far as its channel exceeds the others. The rest are constant."""
    folder.mkdir(parents=True, exist_ok=True)
    weights = np.zeros((3, len(LABELS)), np.float32)
    weights[:, 1:4] = (np.eye(3) * 3 - 1) / 100
    biases = np.array([5, -1, -1, -1, 0, 0.5], np.float32)
    graph = helper.make_graph(
        [
            helper.make_node("ReduceMean", ["input"], ["mean"], axes=[1, 2], keepdims=0),
            helper.make_node("Gemm", ["mean", "weights", "biases"], ["logits"]),
            helper.make_node("Sigmoid", ["logits"], ["output"]),
        ],
        "colours",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, ["batch", 32, 32, 3])],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT, ["batch", len(LABELS)])],
        [numpy_helper.from_array(weights, "weights"), numpy_helper.from_array(biases, "biases")],
    )
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), folder / "model.onnx")
    write_labels(folder / "selected_tags.csv", LABELS)
    return folder


def write_imagenet_tagger(folder):
    """timm's pretrained ResNet-18 (Apache 2.0), turned to read BGR."""
    import timm
    from safetensors.torch import save_file

    folder.mkdir(parents=True)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    weights = model.state_dict()
    save_file(weights | {"conv1.weight": weights["conv1.weight"].flip(1)}, folder / "model.safetensors")
    preparation = {name: model.pretrained_cfg[name] for name in ("input_size", "mean", "std")}
    config = {"architecture": "resnet18", "num_classes": 1000, "model_args": {}, "pretrained_cfg": preparation}
    (folder / "config.json").write_text(json.dumps(config))
    names = timm.data.ImageNetInfo().label_descriptions()
    write_labels(folder / "selected_tags.csv", [(name.split(",")[0].replace(" ", "_"), 0) for name in names])
    return folder


def write_photographs(folder, count):
    """Crops of scikit-image's."""
    folder.mkdir(parents=True)
    for number in range(count):
        whole = Image.fromarray(getattr(photographs, ("chelsea", "coffee", "astronaut", "rocket")[number % 4])())
        shift = 9 * (number // 4)
        whole.crop((shift, 0, whole.width - 90 + shift, whole.height - shift // 2)).save(
            folder / f"IMG_{number:04d}.jpg"
        )
    return folder
