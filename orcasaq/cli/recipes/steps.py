"""The verbs that apply a recipe: a given one, or one chosen from a diagnosis."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ..output import print_json, say
from . import options
from .reports import print_build_command, print_findings, print_skipped, save_report

AUTO_FINDINGS_SHOWN = 3


def quant_step(
    policy: Annotated[Path, Option(help="A recipe, in Firefly's format.")],
    reference: options.Reference,
    inputs: options.Inputs,
    evaluation: options.Eval = None,
    metric: options.Metric = "perplexity",
    bar: Annotated[str, Option(help="rel:X or abs:X.")] = "rel:0.01",
    baseline_metric: Annotated[float | None, Option(help="The float model's value, if already known.")] = None,
    eval_max_length: options.EvalMaxLength = 512,
    include_padding: options.IncludePadding = False,
    device: options.Device = "auto",
    dtype: Annotated[str | None, Option(help="[default: the reference's]")] = None,
    top_n: options.TopN = 10,
    export_policy: options.ExportPolicy = None,
    report_json: options.ReportJson = None,
) -> None:
    """Apply a recipe, and print as JSON whether it meets the bar, what it costs and where it drifts."""
    from firefly_bridge.recipes.bar import Bar
    from firefly_bridge.recipes.experiment import Experiment
    from firefly_bridge.recipes.exports import Exports
    from firefly_bridge.recipes.files import read_recipe
    from firefly_bridge.recipes.metrics import make_metric
    from firefly_bridge.recipes.reference import read_reference
    from firefly_bridge.recipes.step import judge_recipe
    from firefly_bridge.recipes.workload import Workload

    recipe = read_recipe(policy)
    stored = read_reference(reference)
    parsed_bar = Bar.parse(bar)
    workload = Workload(recipe.model_id, inputs, device, dtype or stored.manifest.dtype, include_padding)
    experiment = Experiment(workload, recipe.parsed_scheme())
    judge = make_metric(experiment.runner, metric, evaluation, eval_max_length)
    exports = Exports(policy=export_policy)
    report = judge_recipe(experiment, recipe, stored, judge, parsed_bar, baseline_metric, top_n, exports)
    print_json(report)
    save_report(report_json, report)


def quant_auto(
    model: options.Model,
    inputs: options.Inputs,
    evaluation: options.Eval = None,
    scheme: options.Scheme = "w8a8",
    group_size: options.GroupSize = None,
    rounding: options.Rounding = "search",
    eval_max_length: options.EvalMaxLength = 64,
    with_sensitivity: options.WithSensitivity = False,
    include_padding: options.IncludePadding = False,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    export: options.Export = None,
    export_policy: options.ExportPolicy = None,
    report_json: options.ReportJson = None,
) -> None:
    """Diagnose, treat, measure, and keep the treatment only if it helped."""
    from firefly_bridge.recipes.auto import choose_recipe
    from firefly_bridge.recipes.experiment import Experiment
    from firefly_bridge.recipes.exports import Exports
    from firefly_bridge.recipes.metrics import make_metric
    from firefly_bridge.recipes.workload import Workload
    from firefly_bridge.schemes import parse_scheme

    workload = Workload(model, inputs, device, dtype, include_padding)
    experiment = Experiment(workload, parse_scheme(scheme, group_size, rounding))
    perplexity = make_metric(experiment.runner, "perplexity", evaluation, eval_max_length)
    report = choose_recipe(experiment, perplexity, with_sensitivity, Exports(export, export_policy))

    print_findings(report["findings"], AUTO_FINDINGS_SHOWN)
    route = "; ".join(report["routing"]) or f"nothing found has a treatment for {scheme}"
    say(f"Route: {route}")
    measured = report["perplexity"]
    say(f"Perplexity: {measured['fp']:.3f} in float, {measured['plain']:.3f} plain, {measured['routed']:.3f} routed")
    say(f"Chosen: {report['chosen']}")
    print_skipped(experiment.skipped)
    print_build_command(export_policy, rounding)
    save_report(report_json, report)
