"""The verbs that search for units to keep in high precision."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ...errors import OrcaError
from ..output import print_table, say
from . import options
from .reports import print_build_command, print_findings, print_points, print_skipped, save_plot, save_report


def quant_sensitivity(
    model: options.Model,
    inputs: options.Inputs,
    scheme: options.Scheme = "w8a8",
    group_size: options.GroupSize = None,
    rounding: options.Rounding = "search",
    strategy: options.Strategy = "isolated",
    granularity: options.Granularity = "layer",
    keep_k: Annotated[int, Option(min=0, help="Units to suggest keeping.")] = 4,
    max_measurements: options.MaxMeasurements = 0,
    include_padding: options.IncludePadding = False,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    top_n: options.TopN = 15,
    report_json: options.ReportJson = None,
) -> None:
    """Rank units by how much quantizing them moves the output."""
    from firefly_bridge.recipes.experiment import Experiment
    from firefly_bridge.recipes.search import sensitivity
    from firefly_bridge.recipes.workload import Workload
    from firefly_bridge.schemes import parse_scheme

    workload = Workload(model, inputs, device, dtype, include_padding)
    experiment = Experiment(workload, parse_scheme(scheme, group_size, rounding), granularity)
    report = sensitivity(experiment, strategy, keep_k, max_measurements)

    say(f"All quantized: {report['full_quant_divergence']:.2%} divergence")
    rows = [(unit["unit"], f"{unit['sensitivity']:.2%}") for unit in report["units"][:top_n]]
    print_table(("Unit", "Sensitivity"), rows)
    say(f"Keep in high precision: {', '.join(report['keep_high_precision'])}")
    print_findings(report["findings"], top_n)
    print_skipped(experiment.skipped)
    save_report(report_json, report)


def quant_recipe(
    model: options.Model,
    inputs: options.Inputs,
    scheme: options.Scheme = "w8a8",
    group_size: options.GroupSize = None,
    rounding: options.Rounding = "search",
    strategy: options.Strategy = "isolated",
    granularity: options.Granularity = "layer",
    k_values: Annotated[str, Option(help="Numbers of units to try keeping.")] = "1,2,4,8",
    recovery_target: Annotated[float, Option(min=0, max=1, help="Recommend the first k that recovers this.")] = 0.9,
    accuracy_bar: Annotated[str | None, Option(help="rel:X or abs:X: find the smallest recipe within it.")] = None,
    evaluation: options.Eval = None,
    metric: options.Metric = "perplexity",
    eval_max_length: options.EvalMaxLength = 512,
    max_measurements: options.MaxMeasurements = 0,
    smoothquant: Annotated[bool, Option("--smoothquant", help="Apply SmoothQuant first.")] = False,
    awq: Annotated[bool, Option("--awq", help="Quantize with AWQ.")] = False,
    include_padding: options.IncludePadding = False,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    export: options.Export = None,
    export_policy: options.ExportPolicy = None,
    plot: Annotated[Path | None, Option(help="Write the frontier as a PNG.")] = None,
    report_json: options.ReportJson = None,
) -> None:
    """Find which units to keep in high precision: a recovery curve, or the fewest that meet a bar."""
    from firefly_bridge.evaluation import warning_of_chance
    from firefly_bridge.recipes.bar import Bar
    from firefly_bridge.recipes.experiment import Experiment
    from firefly_bridge.recipes.exports import Exports
    from firefly_bridge.recipes.metrics import make_metric
    from firefly_bridge.recipes.search import meet_bar, recovery_curve
    from firefly_bridge.recipes.treatments import Awq, SmoothQuant, Treatments
    from firefly_bridge.recipes.workload import Workload
    from firefly_bridge.schemes import parse_scheme

    bar = Bar.parse(accuracy_bar) if accuracy_bar else None
    ks = _parse_k_values(k_values)
    if not bar and (evaluation or metric != "perplexity"):
        raise OrcaError("--eval and --metric are used only with --accuracy-bar")
    workload = Workload(model, inputs, device, dtype, include_padding)
    experiment = Experiment(workload, parse_scheme(scheme, group_size, rounding), granularity)
    exports = Exports(export, export_policy)
    treatments: Treatments = ()
    if smoothquant:
        treatments += (SmoothQuant(),)
    if awq:
        treatments += (Awq(group_size=experiment.scheme.group_size),)

    if bar:
        judge = make_metric(experiment.runner, metric, evaluation, eval_max_length)
        report = meet_bar(experiment, strategy, bar, judge, max_measurements, treatments, exports)
        say(f"{report['metric']}: {report['baseline_metric']:.4g} in float, and the bar is {report['threshold']:.4g}")
        if metric == "perplexity" and (warning := warning_of_chance(report["baseline_metric"], experiment.runner)):
            say(f"Warning: {warning}")
    else:
        report = recovery_curve(experiment, strategy, ks, recovery_target, max_measurements, treatments, exports)
        say(f"All quantized: {report['full_quant_divergence']:.2%} divergence")
    print_points(report)
    save_plot(plot, report)
    print_skipped(experiment.skipped)
    print_build_command(export_policy, rounding)
    save_report(report_json, report)


def _parse_k_values(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not all(word.isdecimal() for word in words):
        raise OrcaError(f"--k-values must be whole numbers such as 1,2,4,8, not {text!r}")
    return [int(word) for word in words]
