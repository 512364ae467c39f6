"""Everything that `check` does to one checkpoint, in order."""

from collections.abc import Iterator

from ckptscope.checks.quantization import check_quantization
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.findings import Outcome, finding
from ckptscope.model.words import plural
from ckptscope.sources.session import Session


def examine(checkpoint: Checkpoint, quick: bool, session: Session) -> Iterator[Outcome]:
    """With `quick`, no tensor's values are read but those of a few tiny ones."""
    contents, label = checkpoint.contents, checkpoint.manifest.path
    if checkpoint.manifest.unreadable:
        return
    yield Outcome([f"the headers of {plural(len(contents.tensors), 'tensor')}"], [])
    if (imports := contents.details.get("imports")) is not None:
        message = (
            f"{label}: whether its pickle is safe to load; a list of known dangers can't prove that"
        )
        scanned = f"the pickle's {plural(len(imports), 'import')}, against known dangers"
        yield Outcome([scanned], [finding("not-checked", message)])
    yield check_quantization(label, checkpoint.annotations.quantization.weights)
    if quick:
        message = f"{label}: values, checksums and graphs, since --quick reads headers only"
        yield Outcome([], [finding("not-checked", message)])
    else:
        from ckptscope.checks.checksums import check_checksums
        from ckptscope.checks.non_finite import check_numbers
        from ckptscope.scan.crc import CrcLog

        log = CrcLog(checksums := contents.recorded_checksums())
        yield check_numbers(checkpoint, log.watching(checkpoint.store), session)
        yield check_checksums(checkpoint, checksums, log, session)
    if checkpoint.format.check and contents.main:
        yield checkpoint.format.check(checkpoint.store.open(contents.main), contents, quick)
