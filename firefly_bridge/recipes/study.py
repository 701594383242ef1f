"""A model, a scheme and some inputs: what every Firefly verb starts from."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from orcasaq.errors import OrcaError
from orcasaq.planning.entries import Entry
from orcasaq.planning.plan import Build
from orcasaq.planning.policy import Policy, Rule
from orcasaq.planning.roles import LINEAR_ROLES
from orcasaq.planning.selection import Selection

from .. import texts
from ..running.measure import measure
from ..running.runner import Runner
from ..running.sites import Site
from ..running.skeleton import pick_device
from ..running.variants import Candidate
from ..schemes import Mlx, Scheme, dtype_for
from .treatments import Treated, Treatment, treat

GRANULARITIES = ("layer", "linear", "role")
FIREFLY_MAX_LENGTH = 32
PLAIN_TEXT_WINDOW = 256
PLAIN_TEXT_TOKENS = 2048


@dataclass(frozen=True)
class Setup:
    model: str
    inputs: Path
    device: str = "auto"
    dtype: str = "auto"
    include_padding: bool = False

    def open(self, scheme: str | None = None) -> Runner:
        return Runner.open(self.model, self.device, dtype_for(scheme, self.dtype, pick_device(self.device)))

    def batches(self, runner: Runner, padded: bool = False) -> list[texts.Batch]:
        """Firefly's .json is cut at its max_length. Padding is run only where it counts or must be stored."""
        corpus, tokenizer = texts.read_corpus(self.inputs), runner.tokenizer
        if self.inputs.suffix.lower() == ".json":
            width = corpus.max_length or FIREFLY_MAX_LENGTH
            encoded = tokenizer([texts.plain(sample) for sample in corpus.samples], truncation=True, max_length=width)
            windows = list(map(texts.Window, encoded.input_ids))
        else:
            windows = texts.cut_windows(corpus, tokenizer, PLAIN_TEXT_WINDOW, PLAIN_TEXT_TOKENS)
            width = max(len(window.ids) for window in windows)
        pad = next((token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id) if token is not None), 0)
        if padded or self.include_padding:
            return texts.make_batches(windows, pad, width, self.include_padding, tokenizer.padding_side == "left")
        return texts.make_batches(windows, pad)


def matrix_sites(runner: Runner) -> list[Site]:
    """Every matrix inside a decoder layer but the routers, in forward order."""
    order = {module: number for number, module in enumerate(runner.model.modules())}
    sites = [site for sites in runner.layer_sites for site in sites if site.linears and site.tensor.role != "router"]
    return sorted(sites, key=lambda site: order[site.linears[0]])


class Study:
    def __init__(self, setup: Setup, scheme: Scheme, granularity: str = "layer") -> None:
        if granularity not in GRANULARITIES:
            raise OrcaError(f"granularity must be one of {', '.join(GRANULARITIES)}, not {granularity}")
        self.setup, self.scheme, self.granularity = setup, scheme, granularity
        self.runner = setup.open(scheme.name)
        self.batches = setup.batches(self.runner)
        self.measurements = 0
        self._treated: dict[tuple[Treatment, ...], Treated] = {}
        obstacles = {site: scheme.obstacle(site, self.runner.layout) for site in matrix_sites(self.runner)}
        self.skipped = {site.name: obstacle for site, obstacle in obstacles.items() if obstacle}
        self.sites = [site for site, obstacle in obstacles.items() if not obstacle]
        if not self.sites:
            raise OrcaError(
                f"{scheme.name} can quantize nothing here: {next(iter(self.skipped.values()), 'no matrices')}"
            )
        self.units: dict[str, list[Site]] = defaultdict(list)
        names: dict[str, str] = {}
        for site in self.sites:
            # MLX can't give fused siblings different widths, so they are one unit, under the first one's name.
            joined = self.runner.layout.family.fused_path(site.tensor.path) if isinstance(scheme, Mlx) else site.name
            by = {
                "layer": f"layer.{site.tensor.layer}",
                "role": site.tensor.fine_role,
                "linear": names.setdefault(joined, site.name),
            }
            self.units[by[granularity]].append(site)

    def all_but(self, kept: Collection[str]) -> list[Site]:
        return [site for unit, sites in self.units.items() if unit not in kept for site in sites]

    def candidate(self, quantized: Collection[Site], treatments: tuple[Treatment, ...] = ()) -> Candidate:
        if not treatments:
            return {site: self.scheme.variant(site, self.runner.layout) for site in quantized}
        if treatments not in self._treated:
            self._treated[treatments] = treat(self.runner, self.sites, self.batches, self.scheme, treatments)
        return dict.fromkeys(quantized, self._treated[treatments])

    def divergences(
        self, choices: Sequence[Collection[Site]], treatments: tuple[Treatment, ...] = (), label: str = "Measuring"
    ) -> list[float]:
        self.measurements += len(choices)
        candidates = [self.candidate(quantized, treatments) for quantized in choices]
        return [
            result.divergence for result in measure(self.runner, candidates, self.batches, logits=False, label=label)
        ]

    def memory_bytes(self, quantized: Collection[Site]) -> int:
        """Firefly's count: the units' weights alone, those kept at the dtype of the run."""
        chosen = set(quantized)
        return sum(
            self.scheme.nominal_bytes(site) if site in chosen else site.tensor.size * site.dtype.itemsize
            for site in self.sites
        )

    def exact_bytes(self, quantized: Collection[Site]) -> int:
        """Every tensor of the model, scales included. For an MLX scheme it is the build's size."""
        if isinstance(self.scheme, Mlx):
            return self._build(quantized, self.scheme).tensor_bytes
        replaced = {tensor for site in quantized for tensor in site.tensors}
        floats = sum(
            Entry.copied(self.runner.layout, tensor).nbytes
            for tensor in self.runner.layout.tensors
            if tensor not in replaced
        )
        return floats + sum(map(self.scheme.exact_bytes, quantized))

    def check_exportable(self, treatments: Sequence[Treatment]) -> Mlx:
        if not isinstance(self.scheme, Mlx):
            raise OrcaError(
                f"an MLX build can't hold {self.scheme.name}; search with a scheme such as mlx4 to export a policy"
            )
        if treatments:
            raise OrcaError(f"an MLX build can't hold {treatments[0].name}: it has nowhere to keep the input scales")
        return self.scheme

    def policy(self, quantized: Collection[Site], treatments: Sequence[Treatment]) -> Policy:
        return self._build(quantized, self.check_exportable(treatments)).policy

    def _build(self, quantized: Collection[Site], scheme: Mlx) -> Build:
        layout = self.runner.layout
        # MTP layers never run on text, so no search could pick them out to keep.
        drafts = [
            each for each in layout.tensors if layout.is_mtp(each.name) and each.is_matrix and each.role in LINEAR_ROLES
        ]
        tensors = [*drafts, *(tensor for site in quantized for tensor in site.tensors)]
        paths = tuple(form.path for tensor in tensors for form in layout.split(tensor))
        rules = [Rule(keep_float=True), *([Rule(pattern=paths, include_float=True)] if paths else [])]
        settings = {"name": "recipe", "base_bits": scheme.quant.bits, "group_size": scheme.group_size, "rules": rules}
        return Build.at(Selection(layout, Policy.model_validate(settings)), scheme.quant.bits, scheme.rounding)
