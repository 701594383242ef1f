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

from orcasaq.source.hub.retrying import limit_etag_timeout

FP8_MAX = 448.0
BLOCK = (128, 128)
SCALE_SUFFIX = "_scale_inv"
_KEPT = re.compile(
    r"embed|lm_head|vis|projector|norm|conv|bias|hc_|router|gate\.w|expert_gate|weights_proj|kpool|\.fc\."
)


def expand(scale: torch.Tensor, block: tuple[int, int], shape: torch.Size) -> torch.Tensor:
    """Each block's scale, repeated for every weight of the block. Blocks at the edges may be cut short."""
    block_rows, block_columns = block
    rows, columns = shape[-2:]
    repeated = scale.repeat_interleave(block_rows, -2).repeat_interleave(block_columns, -1)
    return repeated[..., :rows, :columns]


def encode(
    weight: torch.Tensor, block: tuple[int, int], scale_dtype: torch.dtype = torch.float32
) -> tuple[torch.Tensor, torch.Tensor]:
    """e4m3 codes, and one scale for each block of the last two axes."""
    scale = (_block_peaks(weight, block) / FP8_MAX).clamp(min=1e-7)
    if scale_dtype == torch.float8_e8m0fnu:  # It holds only powers of two, and rounding down would clip.
        scale = scale.log2().ceil().exp2()
    scale = scale.to(scale_dtype)
    scaled = weight.float() / expand(scale.float(), block, weight.shape)
    codes = scaled.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    return codes, scale


def _block_peaks(weight: torch.Tensor, block: tuple[int, int]) -> torch.Tensor:
    block_rows, block_columns = block
    rows, columns = weight.shape[-2:]
    missing_rows = -rows % block_rows
    missing_columns = -columns % block_columns
    padded = torch.nn.functional.pad(weight.float().abs(), (0, missing_columns, 0, missing_rows))
    row_peaks = padded.unflatten(-1, (-1, block_columns)).amax(-1)  # [..., rows, blocks across]
    return row_peaks.unflatten(-2, (-1, block_rows)).amax(-2)  # [..., blocks down, blocks across]


def decode_fp8(tensors: dict[str, torch.Tensor], block: tuple[int, int] = BLOCK) -> dict[str, torch.Tensor]:
    """A shard in BF16, as torch decodes it."""
    decoded = {}
    for name, value in tensors.items():
        if name.endswith(SCALE_SUFFIX):
            continue
        if value.dtype == torch.float8_e4m3fn:
            scales = expand(tensors[name + SCALE_SUFFIX].float(), block, value.shape)
            decoded[name] = (value.float() * scales).bfloat16()
        else:
            decoded[name] = value
    return decoded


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
    block: tuple[int, int] = BLOCK,
) -> None:
    folder = Path(source)
    if not folder.is_dir():
        limit_etag_timeout()
        folder = Path(snapshot_download(source, ignore_patterns=["*/*"]))
    out.mkdir(parents=True, exist_ok=True)
    for path in folder.iterdir():
        if path.suffix == ".safetensors":
            save_file(_encode_shard(load_file(path), block), out / path.name, {"format": "pt"})
        elif path.is_file() and path.name not in ("config.json", "model.safetensors.index.json"):
            shutil.copyfile(path, out / path.name)
    config = json.loads((folder / "config.json").read_bytes())
    config["quantization_config"] = fp8_settings(block)
    (out / "config.json").write_text(json.dumps(config, indent=2))


def _encode_shard(tensors: dict[str, torch.Tensor], block: tuple[int, int]) -> dict[str, torch.Tensor]:
    encoded = dict(tensors)
    for name, weight in tensors.items():
        if is_encoded(name, weight):
            codes, scale = encode(weight, block)
            encoded[name] = codes
            encoded[name + SCALE_SUFFIX] = scale
    return encoded


if __name__ == "__main__":
    typer.run(encode_release)
