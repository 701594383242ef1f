"""A release's weights, sorted into those that a build needs and those that it doesn't."""

import re
from collections import defaultdict
from typing import Any, Literal, NamedTuple

from ..documents import without_keys
from ..errors import OrcaError
from ..formats.dtypes import DTYPE_NAMES
from ..source.checkpoint import Checkpoint
from ..source.encodings.registry import read_weights
from ..source.encodings.weight import Hints, Weight
from ..source.headers import MAX_NAME_LENGTH
from ..source.local_paths import without_local_paths
from .experts import ExpertCollector
from .families.family import Family, matches
from .families.trial import find_fault
from .roles import layer_of
from .tied_head import TIE_KEY, find_stored_pair

_MTP = re.compile(r"(^|\.)mtp(_layers)?\.")
_NOT_FOR_THE_RUNTIME = ("quantization_config", "quantization", "_name_or_path", "name_or_path")


class Choices(NamedTuple):
    """What a user may decide for all of a layout's builds."""

    dtype: Literal["F16", "BF16"] | None = None  # The 16-bit type, if it isn't left to the release.
    mtp: bool = True  # Whether multi-token prediction layers stay, in a family that keeps them.


class Inventory:
    """What is known of a release before its tensors are arranged, by a trace or by rules."""

    def __init__(self, source: Checkpoint, family: Family, choices: Choices) -> None:
        self.source = source
        self.family = family
        self.choices = choices
        self._depth = source.depth
        self._try_users_patterns()
        contents = read_weights(source, Hints(family.per_head_kv_scales, family.sharded_qkv))
        self.weights = contents.weights
        self.stored_pair = find_stored_pair(source)
        self.kept: dict[str, Weight] = {}
        self.dropped: dict[str, list[str]] = defaultdict(list)  # Names in the release, by reason.
        if contents.leftovers:
            self.dropped["activation scales, KV scales and recorded shapes, which MLX doesn't use"] = contents.leftovers
        experts = ExpertCollector(source.expert_count)
        for name, weight in self.weights.items():
            if reason := self._reason_to_drop(name):
                self.dropped[reason].append(name)
            else:
                self.kept[name] = weight
                experts.take(name, weight)
        experts.refuse_incomplete()  # A trace may see only the first few.

    @property
    def has_tower(self) -> bool:
        return bool(self.source.config.get("vision_config") or self.source.config.get("vision_encoder"))

    @property
    def has_own_head(self) -> bool:
        """Whether a stored head is used although the config may say that it is tied."""
        return self.stored_pair is not None and not self.stored_pair.look_alike

    @property
    def tied(self) -> bool:
        nested = self.source.config.get("text_config")
        settings = nested if isinstance(nested, dict) else self.source.config
        return settings.get(TIE_KEY) is True and not self.has_own_head

    def is_mtp(self, name: str) -> bool:
        """Whether it belongs to a multi-token prediction layer."""
        layer = layer_of(name)
        if layer is not None and self._depth and layer >= self._depth:
            return True
        return "mtp" in name and bool(_MTP.search(name))

    def runtime_config(self) -> dict[str, Any]:
        """The release's config.json, as the runtime needs it."""
        config = without_local_paths(without_keys(self.source.config, *_NOT_FOR_THE_RUNTIME))
        for section in ("text_config", "vision_config", "audio_config"):
            if section in config and config[section] is None:  # mlx-vlm takes a missing section for an empty one.
                del config[section]
        text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
        for key, alias in self.family.setting_aliases.items():
            if text.get(key) is None and alias in text:
                text[key] = text[alias]
        for key, value in _older_rope_settings(text.get("rope_parameters")).items():
            if text.get(key) is None:
                text[key] = value
        if self.has_own_head:
            config[TIE_KEY] = False
            text[TIE_KEY] = False
        config["model_type"] = self.family.runtime_model_type or config["model_type"]
        return config

    def build_config(self, dtype: str | None) -> dict[str, Any]:
        """The same, naming the 16-bit type that was asked for. A trace sees the release's own."""
        config = self.runtime_config()
        if dtype is None:
            return config
        sections = [config, *(value for value in config.values() if isinstance(value, dict))]
        for section in sections:
            for key in section.keys() & {"dtype", "torch_dtype"}:
                section[key] = DTYPE_NAMES[dtype]
        return config

    def _try_users_patterns(self) -> None:
        if self.family.built_in or self.family == Family():
            return
        if fault := find_fault(self.family, list(self.source.tensors), MAX_NAME_LENGTH):
            raise OrcaError(f"the family file: {fault}")

    def _reason_to_drop(self, name: str) -> str | None:
        if not (self.family.keep_mtp and self.choices.mtp) and self.is_mtp(name):
            return "multi-token prediction layers, which the runtime doesn't load"
        if name.endswith(("rotary_emb.inv_freq", "embeddings.position_ids")):
            return "tables of positions, which the runtime computes"
        if self.stored_pair and name == self.stored_pair.head.name and self.tied:
            return "a head that is tied to the embedding"
        if matches(self.family.drop, name):
            return "dropped by the family's rules"
        return None


def _older_rope_settings(parameters: Any) -> dict[str, Any]:
    """transformers 5 saves only rope_parameters. mlx-lm reads these older keys, or silently takes its defaults."""
    if not isinstance(parameters, dict) or "rope_theta" not in parameters:
        return {}
    settings = {"rope_theta": parameters["rope_theta"]}
    if "partial_rotary_factor" in parameters:
        settings["partial_rotary_factor"] = parameters["partial_rotary_factor"]
    kind = parameters.get("rope_type", parameters.get("type", "default"))
    if kind != "default":
        settings["rope_scaling"] = parameters | {"type": kind}
    elif "mrope_section" not in parameters:
        settings["rope_scaling"] = None
    return settings
