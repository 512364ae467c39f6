"""What the import contracts in pyproject.toml leave out: circles between single modules."""

from graphlib import CycleError, TopologicalSorter

import grimp


def import_circle(package):
    """Return modules that import each other in a circle, inside functions too; or none."""
    graph = grimp.build_graph(package, exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return error.args[1]
    return []


def write_package(folder, import_of_a):
    folder.mkdir()
    (folder / "__init__.py").touch()
    (folder / "a.py").write_text("from . import b\n")
    (folder / "b.py").write_text(import_of_a)


def test_no_modules_import_each_other_in_a_circle():
    assert import_circle("ckptscope") == []


def test_an_import_inside_a_function_counts(tmp_path, monkeypatch):
    write_package(tmp_path / "late", "def f():\n    from . import a\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert set(import_circle("late")) == {"late.a", "late.b"}


def test_an_import_for_type_checking_does_not_count(tmp_path, monkeypatch):
    write_package(tmp_path / "typed", "if TYPE_CHECKING:\n    from . import a\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert import_circle("typed") == []
