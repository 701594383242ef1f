"""Encode a float checkpoint as an FP8 release, for tests, benchmarks and the demo.

python -m tools.encode_fp8 SRC OUT
"""

import json
import re
import shutil
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

FP8_MAX = 448.0
_KEPT = re.compile(
    r"embed|lm_head|vis|projector|norm|conv|bias|hc_|router|gate\.w|expert_gate|weights_proj|kpool|\.fc\."
)


def expand(scale: torch.Tensor, block: tuple[int, int], shape: torch.Size) -> torch.Tensor:
    return scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : shape[-2], : shape[-1]]


def encode(
    weight: torch.Tensor, block: tuple[int, int], scale_dtype: torch.dtype = torch.float32
) -> tuple[torch.Tensor, torch.Tensor]:
    """e4m3 codes, and one scale for each block of the last two axes."""
    rows, columns = weight.shape[-2:]
    padded = torch.nn.functional.pad(weight.float().abs(), (0, -columns % block[1], 0, -rows % block[0]))
    peaks = padded.unflatten(-1, (-1, block[1])).amax(-1).unflatten(-2, (-1, block[0])).amax(-2)
    scale = (peaks / FP8_MAX).clamp(min=1e-7)
    if scale_dtype == torch.float8_e8m0fnu:
        scale = scale.log2().ceil().exp2()
    scale = scale.to(scale_dtype)
    codes = (weight.float() / expand(scale.float(), block, weight.shape)).clamp(-FP8_MAX, FP8_MAX)
    return codes.to(torch.float8_e4m3fn), scale


def decode_fp8(tensors: dict[str, torch.Tensor], block: tuple[int, int] = (128, 128)) -> dict[str, torch.Tensor]:
    """A shard in BF16, as torch decodes it."""
    return {
        name: (value.float() * expand(tensors[f"{name}_scale_inv"].float(), block, value.shape)).bfloat16()
        if value.dtype == torch.float8_e4m3fn
        else value
        for name, value in tensors.items()
        if not name.endswith("_scale_inv")
    }


def is_encoded(name: str, weight: torch.Tensor) -> bool:
    """Real releases encode attention and MLP matrices, and leave the rest."""
    return weight.ndim >= 2 and not _KEPT.search(name)


def fp8_settings(block: tuple[int, int]) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(block),
    }


def encode_release(
    source: Annotated[str, typer.Argument(help="A folder or a Hub id.")],
    out: Path,
    block: tuple[int, int] = (128, 128),
) -> None:
    folder = Path(source if Path(source).is_dir() else snapshot_download(source, ignore_patterns=["*/*"]))
    out.mkdir(parents=True, exist_ok=True)
    for path in folder.iterdir():
        if path.suffix == ".safetensors":
            tensors = load_file(path)
            for name in [name for name, weight in tensors.items() if is_encoded(name, weight)]:
                tensors[name], tensors[f"{name}_scale_inv"] = encode(tensors[name], block)
            save_file(tensors, out / path.name, {"format": "pt"})
        elif path.is_file() and path.name not in ("config.json", "model.safetensors.index.json"):
            shutil.copyfile(path, out / path.name)
    config = json.loads((folder / "config.json").read_bytes()) | {"quantization_config": fp8_settings(block)}
    (out / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    typer.run(encode_release)
