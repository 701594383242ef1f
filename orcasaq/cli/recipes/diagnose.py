"""The verbs that store a reference and look for trouble."""

from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from ...errors import OrcaError
from ..output import print_table, say
from . import options
from .reports import print_findings, print_skipped, save_report


def capture(
    model: options.Model,
    inputs: options.Inputs,
    out: Annotated[Path, Option("--out", "-o", help="The reference folder.")],
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
) -> None:
    """Store every layer's outputs as a reference."""
    from firefly_bridge.recipes import reference
    from firefly_bridge.recipes.workload import Workload

    manifest = reference.capture(Workload(model, inputs, device, dtype), out)
    say(f"{out}: {len(manifest.tap_points)} taps")


def quant_diff(
    reference: options.Reference,
    inputs: options.Inputs,
    candidate: Annotated[str | None, Option("--candidate", "-c", help="[default: the reference's model]")] = None,
    scheme: options.Scheme = "w8a8",
    group_size: options.GroupSize = None,
    rounding: options.Rounding = "search",
    rel_threshold: Annotated[float, Option(min=0, help="Exit with 1 if a tap drifts more; 0 is off.")] = 0.0,
    include_padding: options.IncludePadding = False,
    device: options.Device = "auto",
    candidate_dtype: Annotated[str | None, Option(help="[default: the reference's]")] = None,
    top_n: options.TopN = 15,
    report_json: options.ReportJson = None,
) -> None:
    """Quantize everything, and show where it drifts from the reference."""
    from firefly_bridge.recipes.drift import attribution, measure_drift
    from firefly_bridge.recipes.experiment import Experiment
    from firefly_bridge.recipes.reference import read_reference
    from firefly_bridge.recipes.workload import Workload
    from firefly_bridge.schemes import parse_scheme

    stored = read_reference(reference)
    model = candidate or stored.manifest.model_id
    dtype = candidate_dtype or stored.manifest.dtype
    workload = Workload(model, inputs, device, dtype, include_padding)
    experiment = Experiment(workload, parse_scheme(scheme, group_size, rounding))
    if not candidate:  # A model that the user names is meant to be compared, whatever its weights.
        stored.check_weights(experiment.runner.layout, model)
    drifts = measure_drift(experiment, experiment.candidate(experiment.sites), stored)
    report: dict[str, Any] = {"scheme": scheme, "skipped": experiment.skipped}
    report |= attribution(drifts, top_n)
    report["taps"] = drifts

    rows = []
    for drift in report["worst_taps"]:
        rows.append((drift["tap"], f"{drift['rel_mean']:.2%}", f"{drift['max_abs_diff']:.3g}"))
    print_table(("Tap", "Drift", "Largest change"), rows)
    say(f"First to drift: {report['first_divergent_tap']}")
    print_skipped(experiment.skipped)
    save_report(report_json, report)
    if rel_threshold and not all(drift["rel_mean"] <= rel_threshold for drift in drifts):
        say(f"Drift is over the threshold of {rel_threshold:.2%}.")
        raise Exit(1)


def quant_diagnose(
    reference: options.Reference,
    inputs: Annotated[Path | None, Option("--inputs", "-i", help="Also run the model, for salient channels.")] = None,
    with_sensitivity: options.WithSensitivity = False,
    scheme: options.Scheme = "w8a8",
    bits: Annotated[int, Option(min=2, max=16, help="The activation width to judge outliers at.")] = 8,
    concentration: Annotated[float, Option(help="Largest channel over the median that counts as an outlier.")] = 8.0,
    include_padding: options.IncludePadding = False,
    device: options.Device = "auto",
    top_n: options.TopN = 15,
    report_json: options.ReportJson = None,
) -> None:
    """Name the signatures of quantization trouble, with evidence and a treatment for each."""
    from firefly_bridge.recipes.diagnosis import activation_outliers, diagnose, padding_mask
    from firefly_bridge.recipes.experiment import Experiment
    from firefly_bridge.recipes.reference import read_reference
    from firefly_bridge.recipes.workload import Workload
    from firefly_bridge.schemes import parse_scheme

    if with_sensitivity and not inputs:
        raise OrcaError("--with-sensitivity runs the model, so it needs --inputs")
    stored = read_reference(reference)
    experiment = None
    if inputs:
        workload = Workload(stored.manifest.model_id, inputs, device, stored.manifest.dtype, include_padding)
        experiment = Experiment(workload, parse_scheme(scheme))
        stored.check_weights(experiment.runner.layout, workload.model)
    mask = padding_mask(stored, experiment)
    if include_padding:
        mask = None
    elif mask is None:
        say("This reference doesn't record its padding, so every position counts. Give --inputs to mask it.")
    outliers = activation_outliers(stored.taps, mask, bits, concentration)
    report = diagnose(outliers, experiment, with_sensitivity)

    print_findings(report["findings"], top_n)
    say(f"{len(report['findings'])} findings. Looked for: {', '.join(report['measured'])}.")
    save_report(report_json, report)


def quant_salience(
    model: options.Model,
    inputs: options.Inputs,
    include_padding: options.IncludePadding = False,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    top_n: options.TopN = 15,
    report_json: options.ReportJson = None,
) -> None:
    """Rank matrices by how much a few input channels stand out."""
    from firefly_bridge.recipes.diagnosis import saliences, salient_channels
    from firefly_bridge.recipes.workload import Workload

    workload = Workload(model, inputs, device, dtype, include_padding)
    runner = workload.open_runner()
    ranked = saliences(runner, workload.batches(runner))
    findings = salient_channels(ranked)

    rows = [(salience["fqn"], f"{salience['salience_concentration']:.1f}x") for salience in ranked[:top_n]]
    print_table(("Matrix", "Concentration"), rows)
    print_findings(findings, top_n)
    save_report(report_json, {"saliences": ranked, "findings": findings})
