from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ...errors import OrcaError
from ..output import print_table, say
from . import options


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
    from firefly_bridge.recipes.search import sensitivity
    from firefly_bridge.recipes.study import Setup, Study
    from firefly_bridge.schemes import parse_scheme

    study = Study(
        Setup(model, inputs, device, dtype, include_padding), parse_scheme(scheme, group_size, rounding), granularity
    )
    report = sensitivity(study, strategy, keep_k, max_measurements)
    say(f"All quantized: {report['full_quant_divergence']:.2%} divergence")
    print_table(
        ("Unit", "Sensitivity"), [(unit["unit"], f"{unit['sensitivity']:.2%}") for unit in report["units"][:top_n]]
    )
    say(f"Keep in high precision: {', '.join(report['keep_high_precision'])}")
    options.print_findings(report["findings"], top_n)
    options.print_notes(study)
    options.save_report(report_json, report)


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
    from firefly_bridge.recipes import search
    from firefly_bridge.recipes.files import Exports
    from firefly_bridge.recipes.metrics import Bar, make_metric
    from firefly_bridge.recipes.study import Setup, Study
    from firefly_bridge.recipes.treatments import Awq, SmoothQuant
    from firefly_bridge.schemes import parse_scheme

    ks, bar = k_values.replace(",", " ").split(), Bar.parse(accuracy_bar) if accuracy_bar else None
    if not all(k.isdecimal() for k in ks):
        raise OrcaError(f"--k-values must be whole numbers such as 1,2,4,8, not {k_values!r}")
    if not bar and (evaluation or metric != "perplexity"):
        raise OrcaError("--eval and --metric are used only with --accuracy-bar")
    study = Study(
        Setup(model, inputs, device, dtype, include_padding), parse_scheme(scheme, group_size, rounding), granularity
    )
    treatments = (*[SmoothQuant()] * smoothquant, *[Awq(group_size=study.scheme.group_size)] * awq)
    rest = (max_measurements, treatments, Exports(export, export_policy))
    if bar:
        report = search.meet_bar(
            study, strategy, bar, make_metric(study.runner, metric, evaluation, eval_max_length), *rest
        )
        say(f"{report['metric']}: {report['baseline_metric']:.4g} in float, and the bar is {report['threshold']:.4g}")
        _show(report, report["evaluated"], "metric", report["chosen_k"], plot)
    else:
        report = search.recovery_curve(study, strategy, list(map(int, ks)), recovery_target, *rest)
        say(f"All quantized: {report['full_quant_divergence']:.2%} divergence")
        _show(report, report["curve"], "output_divergence", report["recommended_k"], plot)
    options.print_notes(study, export_policy)
    options.save_report(report_json, report)


def _show(report: dict[str, Any], points: list[dict[str, Any]], key: str, chosen: int, plot: Path | None) -> None:
    measure, frontier = report.get("metric", "Divergence"), report["pareto_frontier_ks"]
    rows = []
    for point in points:
        k, verdict = point["k"], f"{point['recovery']:.1%}" if "recovery" in point else point["passes"]
        marks = {"frontier": k in frontier, "knee": k == report["knee_k"], "chosen": k == chosen}
        rows.append((k, f"{point[key]:.4g}", verdict, f"{point['exact_bytes']:,}", ", ".join(filter(marks.get, marks))))
    print_table(("Kept", measure, "Passes" if "bar" in report else "Recovery", "Model bytes", ""), rows)
    kept = next(point["kept_units"] for point in points if point["k"] == chosen)
    say(f"Keep {chosen}: {', '.join(kept) or 'nothing'} ({report['measurements']} measurements)")
    if plot:
        from orcasaq.plots import frontier_plot

        from ...documents import write_atomically

        placed = {point["k"]: (point["exact_bytes"], point[key], f"k={point['k']}") for point in points}
        series = {"frontier": [placed[k] for k in frontier], "knee": [placed[report["knee_k"]]]}
        write_atomically(plot, frontier_plot(series, measure, log=False))
