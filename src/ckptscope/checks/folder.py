"""Whether a checkpoint's files are all there, hold something, and are what their names say."""

from collections.abc import Sequence

from ckptscope.checks.absent_weights import absent_weights
from ckptscope.core.findings import Outcome, finding
from ckptscope.core.formatting import plural, some_of
from ckptscope.layouts.names import loader_name
from ckptscope.layouts.shards import NUMBERED
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.sources.location import Location
from ckptscope.sources.session import Session


def check_files(checkpoint: Checkpoint) -> Outcome:
    contents, label = checkpoint.contents, checkpoint.manifest.path
    name = checkpoint.companions.checkpoint.name if checkpoint.companions.checkpoint else ""
    findings = []
    numbered = NUMBERED.fullmatch(name)
    if numbered and loader_name(name) and not contents.has_index:
        index = f"{numbered['stem']}{numbered['extension']}.index.json"
        message = f"{label}: its shards have no {index}, without which transformers won't find them"
        findings.append(
            finding("missing-file", message, "fetch it, or `ckptscope convert` the shards")
        )
    if lost := contents.promised:
        message = (
            f"{label}: its index lists {plural(len(lost), 'tensor')} that no shard has: "
            f"{some_of(lost)}"
        )
        findings.append(
            finding(
                "missing-shard", message, "take the index and the shards from one revision", lost
            )
        )
    findings += absent_weights(checkpoint, name)
    return Outcome([], findings)


def check_named_hashes(locations: Sequence[Location], session: Session) -> Outcome:
    """Ollama and the hub's cache name each file after its SHA-256."""
    named = [location for location in locations if location.named_hash]
    if not named:
        return Outcome([], [])
    from ckptscope.scan.digests import Digest, DigestTask, digest_all

    findings = []
    for location, digest in zip(
        named, digest_all([DigestTask(location) for location in named], session), strict=True
    ):
        if not isinstance(digest, Digest):
            raise digest
        if digest.hex != location.named_hash:
            message = (
                f"{location} no longer has the SHA-256 that its blob is named after "
                f"({(location.named_hash or '')[:12]}…)"
            )
            findings.append(
                finding("checksum-mismatch", message, "delete the blob, and download it again")
            )
    return Outcome(
        [f"the SHA-256 that {plural(len(named), 'blob is', 'blobs are')} named after"], findings
    )
