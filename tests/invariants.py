"""What must hold for every manifest."""

import json

import numpy as np
import torch

import ckptscope
from ckptscope.architectures.architecture import Architecture
from ckptscope.architectures.lookup import full_config, model_class
from ckptscope.checks.registry import check_rules
from ckptscope.checks.subject import Subject
from ckptscope.core.rules import run_rules
from ckptscope.views.manifest_json import json_pieces

SPECIMENS = [
    "zip",
    "module",
    "deflated",
    "script",
    "legacy",
    "pickle",
    "tar",
    "nemo",
    "nemo-gzip",
    "pt2",
    "distributed",
    "safetensors",
    "onnx",
    "gguf",
    "npy",
    "npz",
    "flax",
    "keras",
    "tflite",
]


def read(path, **options):
    """A manifest, damaged or not, once it has been held to the invariants."""
    listing = ckptscope.manifest(path, collapse=True, **options)
    assert not listing.failures, listing.failures
    ((manifest, groups, _),) = listing.checkpoints
    assert all(item.rule for item in manifest.findings)
    totals = manifest.totals
    assert len({tensor.name for tensor in manifest.tensors}) == totals.tensors
    assert sum(len(group.members) for group in groups) == totals.tensors
    assert sum(group.elements for group in groups) == totals.elements
    assert sum(group.parameters for group in groups) == totals.parameters

    text = "".join(json_pieces(listing))
    assert text == json.dumps(listing.to_json(), allow_nan=False)
    (listed,) = json.loads(text)["checkpoints"]
    assert [(t["name"], t["dtype"], tuple(t["shape"])) for t in listed["tensors"]] == rows(manifest)
    assert sum(row["parameters"] for row in listed["tensors"]) == totals.parameters
    sizes = dict(manifest.files)
    for tensor in manifest.tensors:
        storage = tensor.storage
        in_file = storage and storage.address[1:] == (None, None) and storage.encoding == "raw"
        if in_file and manifest.ok and tensor.elements:
            assert storage.offset + tensor.byte_range[1] <= sizes[storage.address.file]
    return manifest


def rows(manifest):
    return [(tensor.name, tensor.dtype, tensor.shape) for tensor in manifest.tensors]


def torch_rows(tensors):
    return [(k, str(v.dtype).removeprefix("torch."), tuple(v.shape)) for k, v in tensors.items()]


def codes(manifest, *severities):
    return {
        item.code for item in manifest.findings if item.severity in severities or not severities
    }


def rules(manifest, *severities):
    """Return the rule and the code of each finding of these severities, or of all."""
    return {
        (item.rule, item.code)
        for item in manifest.findings
        if item.severity in severities or not severities
    }


def faults(target, **options):
    """Return the rule and the code of each error and warning that `check` finds in a target."""
    check = ckptscope.check(target, **options)
    assert not check.failures
    found = set()
    for checked in check.checkpoints:
        assert not [text for text in checked.not_checked if "gave no answer" in text]
        found |= rules(checked.manifest, "error", "warning")
    return found


def report_of(rule_id, target):
    """Run one rule of `check` alone: the way to test a rule that no finding is named after."""
    (rule,) = (rule for rule in check_rules() if rule.id == rule_id)
    with ckptscope.open(target) as checkpoint:
        subject = Subject(checkpoint, ckptscope.Session())
        return run_rules([rule], subject, subject.path)


def message(manifest, code):
    return "\n".join(
        f"{item.message} {item.hint}" for item in manifest.findings if item.code == code
    )


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    assert actual.shape == expected.shape
    as_bytes = [
        t.detach().resolve_conj().resolve_neg().flatten().contiguous() for t in (actual, expected)
    ]
    assert np.array_equal(
        *(torch.empty(t.shape, dtype=t.dtype).copy_(t).view(torch.uint8) for t in as_bytes)
    )


def assert_holds(path, tensors, **options):
    """The file has exactly these tensors, with these values."""
    manifest = read(path, **options)
    assert not codes(manifest, "error", "warning"), manifest.findings
    assert sorted(rows(manifest)) == sorted(torch_rows(tensors))
    with ckptscope.open(path, **options) as checkpoint:
        for name, expected in tensors.items():
            assert_same_bits(checkpoint.read_torch(name), expected)
    return manifest


def architecture_of(stated):
    """Return the model that the tables make of a config, in the class that it names."""
    config = full_config(stated)
    return Architecture(config, model_class(config).name)
