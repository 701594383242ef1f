"""Writing what a calibrator rounds, with a receipt for each layer."""

from collections import defaultdict

from ..planning.tensors import ModelTensor
from ..rounding.calibration import Calibrator, PackedRows
from ..rounding.methods import Quantize
from .job import Job
from .journal import Receipt
from .resuming import claimed_outputs, is_on_disk
from .writer import Output, Writer


def write_calibrated(
    job: Job,
    calibrator: Calibrator,
    outputs: dict[ModelTensor, tuple[Output, ...]],
    source_checksum: str,
    progress: bool,
) -> None:
    def key_of(layer: int | None) -> str:
        """A layer's rounding rests on all the weights before it, so it holds for this very source only."""
        return f"layer {layer} of {source_checksum}"

    by_layer = defaultdict(list)
    for tensor, its_outputs in outputs.items():
        if any(output.is_calibrated for output in its_outputs):
            by_layer[tensor.layer].append(tensor)
    actions: dict[ModelTensor, dict[str, Quantize]] = {}
    for layer, tensors in by_layer.items():
        if not _keep_earlier(job, key_of(layer)):
            actions |= {tensor: _actions_by_build(outputs[tensor]) for tensor in tensors}
    if not actions:
        return
    for layer, results in calibrator.round(actions, progress):
        coverage = None
        with Writer() as writer:
            for rows in results:
                _write(writer, rows, outputs[rows.tensor])
                coverage = coverage or rows.coverage
        job.add(Receipt(key_of(layer), writer.written, coverage=coverage))
        job.committer.commit()


def _write(writer: Writer, rows: PackedRows, outputs: tuple[Output, ...]) -> None:
    """Part by part, as a tensor that shares its stored matrix doesn't lie in one piece there."""
    actions = _actions_by_build(outputs)
    arrays = rows.packed.as_stored(actions[rows.builds[0]].dtype)
    start = -rows.row
    for stored_row, part in rows.tensor.placed_parts():
        stop = start + part.shape[0]
        if start >= 0 and stop <= len(arrays[0]):
            for output in outputs:
                if output.build in rows.builds:
                    writer.write(output, stored_row, [array[start:stop] for array in arrays])
        start = stop


def _actions_by_build(outputs: tuple[Output, ...]) -> dict[str, Quantize]:
    actions = {}
    for output in outputs:
        if isinstance(output.action, Quantize) and output.is_calibrated:
            actions[output.build] = output.action
    return actions


def _keep_earlier(job: Job, key: str) -> bool:
    receipt = job.journal.earlier_receipt(key)
    if receipt is None:
        return False
    written = claimed_outputs(job, receipt)
    if written is None or not all(map(is_on_disk, written)):
        return False
    job.count(receipt)
    return True
