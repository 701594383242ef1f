"""Releases that ship no chat template, because theirs is a program."""

from ..documents import json_bytes, parse_json

_TOKENIZER_CONFIG = "tokenizer_config.json"
# Model types whose template mlx-lm has built in, under the same name, and uses only when it is told to.
_BUILT_INTO_MLX_LM = ("deepseek_v32",)


def with_chat_template(files: dict[str, bytes], model_type: str) -> dict[str, bytes]:
    """Without a template, mlx-lm would hand a chat model the bare prompt."""
    if model_type not in _BUILT_INTO_MLX_LM or _TOKENIZER_CONFIG not in files:
        return files
    config = parse_json(files[_TOKENIZER_CONFIG], _TOKENIZER_CONFIG)
    has_template_file = any(file.startswith("chat_template") for file in files)
    if has_template_file or config.get("chat_template") or config.get("chat_template_type"):
        return files
    config["chat_template_type"] = model_type
    return files | {_TOKENIZER_CONFIG: json_bytes(config)}
