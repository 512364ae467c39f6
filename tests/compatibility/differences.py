"""Find where an observation breaks with a recorded one."""

from math import isclose

from fields import TEXT


def breaks(recorded, observed, path=""):
    """Return a sentence for each place where `observed` doesn't say what `recorded` does.

    A dict may gain keys, findings may gain notes, and a list of sentences may gain its first.
    A finding that had no hint may gain one.
    """
    if isinstance(recorded, dict) and isinstance(observed, dict):
        return _dict_breaks(recorded, observed, path)
    if isinstance(recorded, list) and isinstance(observed, list):
        return _list_breaks(recorded, observed, path)
    if path.endswith(".hint") and recorded is None and observed == TEXT:
        return []
    if _is_same_value(recorded, observed):
        return []
    return [f"{path} was {recorded!r}, and is {observed!r}"]


def _dict_breaks(recorded, observed, path):
    sentences = []
    for name, value in recorded.items():
        if name in observed:
            sentences += breaks(value, observed[name], f"{path}.{name}")
        else:
            sentences.append(f"{path}.{name} is gone")
    return sentences


def _list_breaks(recorded, observed, path):
    if path.endswith(".findings"):
        return _finding_breaks(recorded, observed, path)
    if path == ".keywords":
        return [f"the text lost {word}" for word in recorded if word not in observed]
    if path == ".csv":
        width = len(recorded[0])  # columns may be added after the recorded ones
        observed = [row[:width] for row in observed]
    if recorded == [] and observed == [TEXT]:
        return []
    if len(recorded) != len(observed):
        return [f"{path} was {recorded!r}, and is {observed!r}"]
    sentences = []
    for index, (old, new) in enumerate(zip(recorded, observed, strict=True)):
        sentences += breaks(old, new, f"{path}.{index}")
    return sentences


def _finding_breaks(recorded, observed, path):
    """Findings come in any order, and a further note changes no verdict."""
    sentences = []
    added = list(observed)
    for finding in recorded:
        matches = [candidate for candidate in added if not breaks(finding, candidate)]
        if matches:
            added.remove(matches[0])
        else:
            sentences.append(f"{path} lost {finding}")
    for finding in added:
        if finding["severity"] != "note":
            sentences.append(f"{path} gained {finding}")
    return sentences


def _is_same_value(recorded, observed):
    if type(recorded) is not type(observed):
        return False
    if isinstance(recorded, float):  # a sum depends on the order in which a processor adds
        return isclose(recorded, observed, rel_tol=1e-5, abs_tol=1e-12)
    return recorded == observed
