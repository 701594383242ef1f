"""Writing a checkpoint's files."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Tensors = dict[str, torch.Tensor]


def write_checkpoint(folder: Path, tensors: Tensors, json_files: dict[str, Any]) -> None:
    folder.mkdir(parents=True)
    write_tensors(folder, tensors)
    _write_tokenizer(folder)
    for name, content in json_files.items():
        (folder / name).write_text(json.dumps(content, indent=1))


def write_tensors(folder: Path, tensors: Tensors) -> None:
    # safetensors refuses views, and tensors that share memory.
    separate = {name: value.clone(memory_format=torch.contiguous_format) for name, value in tensors.items()}
    save_file(separate, folder / "model.safetensors", {"format": "pt"})


def _write_tokenizer(folder: Path) -> None:
    tokens = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
