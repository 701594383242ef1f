from pathlib import Path
from typing import Annotated

from typer import Option

from ..output import print_json, say
from . import options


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
    from firefly_bridge.recipes import files, steps, taps
    from firefly_bridge.recipes.metrics import Bar, make_metric
    from firefly_bridge.recipes.study import Setup, Study

    recipe, stored, parsed = files.read_recipe(policy), taps.read_reference(reference), Bar.parse(bar)
    study = Study(
        Setup(recipe.model_id, inputs, device, dtype or stored.manifest.dtype, include_padding), recipe.parsed_scheme()
    )
    judge = make_metric(study.runner, metric, evaluation, eval_max_length)
    report = steps.step(
        study, recipe, stored, judge, parsed, baseline_metric, top_n, files.Exports(policy=export_policy)
    )
    print_json(report)
    options.save_report(report_json, report)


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
    from firefly_bridge.recipes import files, steps
    from firefly_bridge.recipes.metrics import make_metric
    from firefly_bridge.recipes.study import Setup, Study
    from firefly_bridge.schemes import parse_scheme

    study = Study(Setup(model, inputs, device, dtype, include_padding), parse_scheme(scheme, group_size, rounding))
    perplexity = make_metric(study.runner, "perplexity", evaluation, eval_max_length)
    report = steps.auto(study, perplexity, with_sensitivity, files.Exports(export, export_policy))
    options.print_findings(report["findings"], 3)
    say(f"Route: {'; '.join(report['routing']) or f'nothing found has a treatment for {scheme}'}")
    say("Perplexity: {fp:.3f} in float, {plain:.3f} plain, {routed:.3f} routed".format(**report["perplexity"]))
    say(f"Chosen: {report['chosen']}")
    options.print_notes(study, export_policy)
    options.save_report(report_json, report)
