"""The JSON fields that the release's docs/api.md names. Only these are recorded and compared.

A table says of each field how much of it is promised, and also stands for a list of such objects.
Where the docs name an object but not its keys, such as `summary`, the table has the release's.
"""

VALUE = "the whole value"
PROSE = "that it is text, a list of texts, or a dict of texts under these keys"

TEXT = "<text>"  # stands in a recording for any words


def values(names):
    return dict.fromkeys(names.split(), VALUE)


def prose(names):
    return dict.fromkeys(names.split(), PROSE)


FINDING = values("code severity tensors") | prose("message hint")
FAILURE = prose("message hint")
STATS = values("finite nan inf zeros min max mean std histogram")
ADJUSTMENT = values("kind elements tensors inferred") | prose("description")
TOTALS = values("tensors elements bytes parameters partial") | {"adjustments": ADJUSTMENT}
TENSOR = {
    **values("name dtype shape elements parameters bytes alias_of strides role complete"),
    "recovered_name": VALUE,
    "location": values("file member offset"),
    "ops": values("node op input attributes"),
    "stats": STATS,
}
GROUP = {
    **values("pattern count elements parameters inferred indexes"),
    "variants": values("dtype shape count indexes"),
    "stats": STATS,
}
CHECKPOINT = {
    **values("path format state_key metadata"),
    "files": values("path bytes"),
    "details": values("architecture container imports opsets operators context_length"),
    "totals": TOTALS,
    "findings": FINDING,
}
LISTING = CHECKPOINT | {"tensors": TENSOR, "groups": GROUP}
SUMMARY = {
    **CHECKPOINT,
    **values("name architecture bytes_by_dtype bits_per_weight"),
    "groups": GROUP,
    "training": values("trainer weights_entry epoch step bytes"),
    "quantization": values("scheme bits grouping tensors"),
    "model": values(
        "kind layers hidden_size heads kv_heads vocabulary context_length experts active_experts "
        "active_parameters components absent_components"
    ),
    "adapter": {
        **values("method convention ranks alpha scales rank_stabilized base targets saved_whole"),
        "training": VALUE,
        "not_applied": PROSE,
    },
    "memory": {
        **values("runtime context batch weights_bytes cache_bytes fits max_context"),
        "unknown": PROSE,
    },
    "diagnostics": {
        "voice": {
            **values("verdict speakers speaker_names wrapped wrapped_in encoder baked relevant"),
            **prose("meaning problems"),
        }
    },
}
NODE = values("name path repeat tensors elements parameters tensor")
NODE["children"] = NODE
PAIR = {
    **values("a b status rel_l2 cosine max_abs differing non_finite"),
    **values("dtype_a dtype_b shape_a shape_b"),
    "transforms": PROSE,
}
SAVE = {
    **values("path step epoch loss learning_rate drift worst verdict resumable copies"),
    "drift_by_layer": VALUE,
    "not_resumable": PROSE,
    "findings": FINDING,
}
RUN_REPORT = {
    **values(
        "status scope expected_placement model_revision round artifacts response_text "
        "runtime_binary_sha256 input_image_sha256 input_audio_sha256 audio_chunks audio_frames "
        "audio_duration_s audio_rms_pcm16 pcm_sha256 merged_wav_sha256 peak_rss_kib_from_time "
        "wall_clock_from_time sampled_process_profile"
    ),
    "was_warned": VALUE,  # the stored preset's observation
    **prose("quality warnings"),
    "failures": values("check") | prose("message"),
}

DOCUMENTED = {
    "inspect": {"checkpoints": SUMMARY, "total_bytes": VALUE},
    "manifest": {"checkpoints": LISTING, "totals": TOTALS, "failures": FAILURE},
    "stats": {"checkpoints": LISTING},
    "check": {
        "checkpoints": CHECKPOINT | values("verdict") | prose("checked not_checked"),
        "failures": FAILURE,
    },
    "tree": CHECKPOINT | {"tree": NODE},
    "browse": CHECKPOINT | {"tree": NODE},
    "report": values("output verdict"),
    "meta": values("metadata config key value"),
    "show": values("name dtype shape slice slice_shape values abridged"),
    "diff": {
        **values("verdict values_compared only_in_a only_in_b by_quantization expect_same"),
        **values("ignored settings_compared settings_not_compared"),
        "causes": PROSE,
        "pairs": PAIR,
        "settings": values("name a b lines"),
        "adapter": values("applied"),
        "ambiguous": values("a b"),
    },
    "convert": {
        **values("files companions"),
        "summary": values(
            "tensors bytes renamed transposed rearranged dequantized densified cast merged folded "
            "left_out"
        ),
        **prose("warnings notes"),
        "tensors": values("name source dtype shape") | prose("changes"),
        "left_out": values("name") | prose("reason"),
    },
    "history": {
        **values("last_good last_resumable first_bad never_moved"),
        "checkpoints": SAVE,
        "failures": FAILURE,
    },
    "hash": {
        **values("record_version revision"),
        "files": values("path bytes sha256"),
        "failures": FAILURE,
    },
    "verify": values("ok against revision") | {"files": values("path status") | prose("reason")},
    "verify-run": RUN_REPORT,
}
# Lists to which the docs give no order.
UNORDERED = {"diff": ["pairs"], "convert": ["tensors", "left_out"]}


def promised(command, document, only=()):
    """Return what is promised of a command's JSON; with `only`, just those dotted fields."""
    table = DOCUMENTED[command]
    if only:
        table = _narrowed(table, only)
    kept = _kept(document, {"schema": VALUE} | table)

    for name in UNORDERED.get(command, []):
        kept.get(name, []).sort(key=_row_name)
    for checkpoint in kept.get("checkpoints", [kept]):
        if "findings" in checkpoint:
            checkpoint["findings"] = list(filter(_is_promised, checkpoint["findings"]))
    return kept


def _row_name(row):
    return row.get("name") or row["a"]


def _is_promised(finding):
    """Return False for a note that only says in words what wasn't checked, as that may shrink."""
    return finding["code"] != "not-checked" or bool(finding.get("tensors"))


def _narrowed(table, paths):
    below = {}
    for path in paths:
        name, _, rest = path.partition(".")
        below.setdefault(name, []).append(rest)
    return {
        name: table[name] if "" in rests else _narrowed(table[name], rests)
        for name, rests in below.items()
    }


def _kept(value, table):
    if table is PROSE:
        return _without_words(value)
    if table is not VALUE and isinstance(value, list):
        return [_kept(element, table) for element in value]
    if table is not VALUE and isinstance(value, dict):
        return {name: _kept(field, table[name]) for name, field in value.items() if name in table}
    return value


def _without_words(value):
    if isinstance(value, str):
        return TEXT
    if isinstance(value, dict):
        return {name: _without_words(field) for name, field in value.items()}
    if isinstance(value, list) and value and all(isinstance(line, str) for line in value):
        return [TEXT]
    return value
