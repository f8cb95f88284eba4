"""Tokenizers as transformers stores them, for models with random weights."""

import json
from pathlib import Path

from ...captions.tokenizer import bundled, clip_vocabulary, qwen_vocabulary
from ..checkpoint import Config


def write_clip_tokenizer(folder: Path, pad: str) -> None:
    write_merges(folder, *clip_vocabulary(), {"model_max_length": 77, "pad_token": pad})


def write_merges(folder: Path, vocabulary: dict[str, int], merges: list[tuple[str, str]], config: Config) -> None:
    folder.mkdir()
    for name, text in {
        "vocab.json": json.dumps(vocabulary),
        "merges.txt": "#version: 0.2\n" + "".join(f"{left} {right}\n" for left, right in merges),
        "tokenizer_config.json": json.dumps(config),
    }.items():
        (folder / name).write_text(text, encoding="utf-8", newline="\n")


def write_t5_tokenizer(folder: Path) -> None:
    folder.mkdir()
    (folder / "tokenizer.json").write_text(bundled("t5/tokenizer.json"), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps({"model_max_length": 512}), encoding="utf-8")


def write_qwen_tokenizer(folder: Path) -> None:
    vocabulary, merges = qwen_vocabulary()
    write_merges(folder, vocabulary | {"<|endoftext|>": len(vocabulary)}, merges, {})
