"""Making a recipe's release, and the float checkpoint that holds the same values."""

import re
from pathlib import Path

import numpy as np
import torch

from .encoding import encode_tensors, encoded_files
from .folders import Tensors, write_checkpoint
from .layouts import STEPS
from .models import TinyModel, randomized
from .recipes import Recipe, Sections, Settings, edited
from .runtimes import initial_parameters


class Release:
    def __init__(self, recipe: Recipe, scratch: Path) -> None:
        torch.manual_seed(0)
        self._recipe = recipe
        self._model = TinyModel(recipe, recipe.make, scratch) if recipe.make else None
        saved_config = self._model.config if self._model else {"model_type": recipe.model_type}
        self._config = _release_config(saved_config, recipe.config)
        saved = (self._model.tensors if self._model else {}) | self._borrowed()
        self._saved_names = {_renamed(name, recipe.rename): name for name in saved}
        self._floats = {name: self._turned(name, saved[old]) for name, old in self._saved_names.items()}
        self._encoded = encode_tensors(recipe, self._floats)

    @property
    def can_be_copied(self) -> bool:
        return bool(self._encoded.exact_bits)

    def write_source(self, folder: Path) -> None:
        stored = self._encoded.stored
        drafts = {_renamed(name, self._recipe.draft): value for name, value in stored.items()}
        files = encoded_files(self._recipe, self._config) if self._encoded.decoded else {"config.json": self._config}
        write_checkpoint(folder, stored | drafts, files)

    def write_control(self, folder: Path) -> None:
        self._write_floats(folder, self._floats | self._encoded.decoded)

    def write_markers(self, folder: Path) -> None:
        """A control in which each tensor that can be copied is filled with its width. Loading shows where they go."""
        widths = self._encoded.exact_bits
        markers = {name: torch.full_like(self._floats[name], bits) for name, bits in widths.items()}
        self._write_floats(folder, self._floats | markers)

    def transformers_logits(self) -> np.ndarray:
        assert self._model, "transformers lacks this model"
        decoded = self._encoded.decoded
        return self._model.logits({self._saved_names[name]: self._turned(name, decoded[name]) for name in decoded})

    def _write_floats(self, folder: Path, tensors: Tensors) -> None:
        self._apply(self._recipe.sanitize, tensors)
        write_checkpoint(folder, tensors, {"config.json": self._config})

    def _borrowed(self) -> Tensors:
        if not self._recipe.borrow:
            return {}
        initial = initial_parameters(self._config, self._recipe.runtime)
        names = [name for name in initial if re.search(self._recipe.borrow, name)]
        tensors = {name: randomized(name, torch.from_numpy(initial[name])) for name in names}
        self._apply(self._recipe.unsanitize, tensors)
        return tensors

    def _apply(self, steps: list[str], tensors: Tensors) -> None:
        for step in steps:
            STEPS[step](tensors, self._config.get("text_config", self._config))

    def _turned(self, name: str, value: torch.Tensor) -> torch.Tensor:
        is_transposed = self._recipe.transpose and re.search(self._recipe.transpose, name)
        return value.mT if is_transposed else value


def _renamed(name: str, rewrites: dict[str, str]) -> str:
    for pattern, replacement in rewrites.items():
        name = re.sub(pattern, replacement, name)
    return name


def _release_config(saved: Settings, changes: Sections) -> Settings:
    config: Settings = saved | {"dtype": "bfloat16"}
    if "text_config" in config:
        config["text_config"] = edited(_with_older_rope_keys(config["text_config"]), changes.text)
        config["text_config"]["dtype"] = "bfloat16"
    else:
        config = edited(_with_older_rope_keys(config), changes.text)
    for key, tower_changes in (("vision_config", changes.vision), ("audio_config", changes.audio)):
        if tower_changes:
            config[key] = edited(config.get(key) or {}, tower_changes)
    return edited(config, changes.top)


def _with_older_rope_keys(text: Settings) -> Settings:
    """Releases spell these as transformers 4 did, and the runtimes read that spelling."""
    rope = text.get("rope_parameters") or {}
    if "rope_theta" not in rope:
        return text
    kind = rope.get("rope_type", "default")
    is_scaled = kind != "default" or "mrope_section" in rope
    older = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    older["rope_scaling"] = rope | {"type": kind} if is_scaled else None
    return older | text
