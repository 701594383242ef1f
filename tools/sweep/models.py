"""Tiny random models in transformers."""

import copy
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from .folders import Tensors, write_tensors
from .recipes import Recipe, Sections, Settings, edited, sizes
from .runtimes import EXPERTS, TOKEN_IDS

_GAINS = re.compile(r"norm|(scale|scalar|sinks?)$")
_DECAY_RATES = ("A_log", "dt_bias", "dt_proj.bias")


class TinyModel:
    """A model, with the tensors and config that `save_pretrained` gives it."""

    def __init__(self, recipe: Recipe, sections: Sections, scratch: Path) -> None:
        self._folder = scratch
        self._model = _instantiate(recipe, _tiny_config(recipe.model_type, copy.deepcopy(sections)))
        saved_names = set(self._model.state_dict())
        for name, value in [*self._model.named_parameters(), *self._model.named_buffers()]:
            if name in saved_names:
                is_zero = recipe.zero and re.search(recipe.zero, name)
                value.data.copy_(torch.zeros_like(value) if is_zero else randomized(name, value.data))
        self._model.save_pretrained(scratch, save_original_format=not recipe.fused_experts)
        self.tensors = {name: value.clone() for name, value in load_file(scratch / "model.safetensors").items()}
        self.config: Settings = json.loads((scratch / "config.json").read_text())

    def logits(self, replacements: Tensors) -> np.ndarray:
        """With some tensors replaced, by their saved names."""
        model = self._model
        if replacements:
            write_tensors(self._folder, self.tensors | replacements)
            model = type(model).from_pretrained(self._folder, config=model.config, dtype=torch.float32)
        with torch.no_grad():
            return model(input_ids=torch.from_numpy(TOKEN_IDS)).logits.numpy()


def randomized(name: str, initial: torch.Tensor) -> torch.Tensor:
    """Values that BF16 holds exactly, and that are large enough for every tensor to matter to the logits."""
    if name.endswith("tid2eid"):  # Which experts each token goes to.
        return torch.rand(len(initial), EXPERTS).argsort()[:, : initial.shape[1]]
    if not initial.is_floating_point():
        return initial
    noise = torch.randn(initial.shape)
    if name.endswith(_DECAY_RATES):
        values = initial
    elif _GAINS.search(name):
        values = ((initial + noise / 4) * 64).round() / 64  # Still exact after a runtime adds 1.
    elif initial.ndim >= 2 and not name.endswith("bias"):
        values = noise * 0.7 / initial.shape[-1] ** 0.5
    else:
        values = initial + noise / 20
    return values.bfloat16().float()


def _instantiate(recipe: Recipe, config: Any) -> Any:
    if recipe.model_class:
        return getattr(transformers, recipe.model_class)(config).eval()
    has_tower = hasattr(config, "text_config") and recipe.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    auto = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    return auto.from_config(config, dtype=torch.float32).eval()


def _tiny_config(model_type: str, sections: Sections) -> Any:
    defaults = _defaults(model_type)
    if "text_config" not in defaults:
        return transformers.AutoConfig.for_model(model_type, **_tiny_text(defaults, sections.text))
    text_type = sections.text.get("model_type")
    text_defaults = _defaults(text_type) if text_type else defaults["text_config"]
    settings = _known(sizes().wrapper, defaults)
    settings["text_config"] = _tiny_text(text_defaults, sections.text)
    settings["tie_word_embeddings"] = text_defaults.get("tie_word_embeddings", False)
    for key, changes in (("vision_config", sections.vision), ("audio_config", sections.audio)):
        if defaults.get(key) or changes:
            settings[key] = edited(_known(sizes().tower, defaults.get(key) or {}), changes)
    return transformers.AutoConfig.for_model(model_type, **edited(settings, sections.top))


def _tiny_text(defaults: Settings, changes: Settings) -> Settings:
    settings = _known(sizes().text, defaults)
    depth = sizes().text["num_hidden_layers"]
    for key, schedule in defaults.items():
        if key.endswith("_types") and isinstance(schedule, list) and len(schedule) == defaults.get("num_hidden_layers"):
            # Both kinds of layer must appear, and most layers must have experts.
            kinds = list(dict.fromkeys(schedule))
            leading = 1 if key == "mlp_layer_types" else depth - 1
            settings[key] = [kinds[0]] * leading + [kinds[-1]] * (depth - leading)
    return edited(settings, changes)


def _defaults(model_type: str) -> Settings:
    return transformers.AutoConfig.for_model(model_type).to_dict()


def _known(settings: Settings, defaults: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key in defaults}
