from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from ...errors import OrcaError
from ..output import print_table, say
from . import options


def capture(
    model: options.Model,
    inputs: options.Inputs,
    out: Annotated[Path, Option("--out", "-o", help="The reference folder.")],
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
) -> None:
    """Store every layer's outputs as a reference."""
    from firefly_bridge.recipes import taps
    from firefly_bridge.recipes.study import Setup

    say(f"{out}: {len(taps.capture(Setup(model, inputs, device, dtype), out).tap_points)} taps")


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
    from firefly_bridge.recipes import taps
    from firefly_bridge.recipes.study import Setup, Study
    from firefly_bridge.schemes import parse_scheme

    stored = taps.read_reference(reference)
    setup = Setup(
        candidate or stored.manifest.model_id, inputs, device, candidate_dtype or stored.manifest.dtype, include_padding
    )
    study = Study(setup, parse_scheme(scheme, group_size, rounding))
    rows = taps.drift(study.runner, study.candidate(study.sites), setup.batches(study.runner, padded=True), stored)
    report = {"scheme": scheme, "skipped": study.skipped, **taps.attribution(rows, top_n), "taps": rows}
    print_table(
        ("Tap", "Drift", "Largest change"),
        [(row["tap"], f"{row['rel_mean']:.2%}", f"{row['max_abs_diff']:.3g}") for row in report["worst_taps"]],
    )
    say(f"First to drift: {report['first_divergent_tap']}")
    options.print_notes(study)
    options.save_report(report_json, report)
    if rel_threshold and not all(row["rel_mean"] <= rel_threshold for row in rows):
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
    from firefly_bridge.recipes import diagnosis, steps, taps
    from firefly_bridge.recipes.study import Setup, Study
    from firefly_bridge.schemes import parse_scheme

    if with_sensitivity and not inputs:
        raise OrcaError("--with-sensitivity runs the model, so it needs --inputs")
    stored = taps.read_reference(reference)
    study = (
        Study(
            Setup(stored.manifest.model_id, inputs, device, stored.manifest.dtype, include_padding),
            parse_scheme(scheme),
        )
        if inputs
        else None
    )
    mask = (
        stored.mask
        if stored.mask is not None or not study
        else taps.mask_of(study.setup.batches(study.runner, padded=True))
    )
    if mask is None and not include_padding:
        say("This reference doesn't record its padding, so every position counts. Give --inputs to mask it.")
    if mask is not None and any(values.shape[:2] != mask.shape for values in stored.taps.values()):
        raise OrcaError("the reference was captured on other inputs")
    outliers = diagnosis.activation_outliers(stored.taps, None if include_padding else mask, bits, concentration)
    report = steps.diagnose(outliers, study, with_sensitivity)
    options.print_findings(report["findings"], top_n)
    say(f"{len(report['findings'])} findings. Looked for: {', '.join(report['measured'])}.")
    options.save_report(report_json, report)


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
    from firefly_bridge.recipes import diagnosis
    from firefly_bridge.recipes.study import Setup

    setup = Setup(model, inputs, device, dtype, include_padding)
    runner = setup.open()
    rows = diagnosis.saliences(runner, setup.batches(runner))
    report = {"saliences": rows, "findings": diagnosis.salient_channels(rows)}
    print_table(
        ("Matrix", "Concentration"), [(row["fqn"], f"{row['salience_concentration']:.1f}x") for row in rows[:top_n]]
    )
    options.print_findings(report["findings"], top_n)
    options.save_report(report_json, report)
