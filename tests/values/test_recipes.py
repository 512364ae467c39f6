"""Recipes are compared and hashed inside tensors, and pickled for workers."""

import itertools
import pickle
import subprocess
import sys
import typing

import pytest

from ckptscope.core import recipes
from ckptscope.core.dtypes import FLOAT32
from ckptscope.core.shapes import reshaping
from ckptscope.core.tensors import Derived, Tensor

EXAMPLES = [
    recipes.Constant((1.0,)),
    recipes.Rearranged(reshaping((1,))),
    recipes.Concatenated(0),
    recipes.Padded(),
    recipes.Chained(),
    recipes.Reinterpreted(),
    recipes.Cast(),
    recipes.Unpacked(4),
    recipes.Blockwise(recipes.Operation.ADD, (1,)),
    recipes.Mean((1.0,)),
    recipes.Elementwise(recipes.Function.EXP),
    recipes.TakenColumns(),
    recipes.UnpackedDown(4),
    recipes.ScaledRows(4, 128),
    recipes.Shortcut(Tensor("w", FLOAT32, (1,))),
    recipes.MatrixProduct(),
    recipes.Norms(0),
    recipes.Unknowable("a reason"),
]


def made_by(recipe):
    return Tensor("w", FLOAT32, (1,), assembly=Derived(recipe, ()))


def test_every_recipe_has_an_example():
    assert set(map(type, EXAMPLES)) == set(typing.get_args(recipes.Recipe))


def test_tensors_made_by_recipes_of_different_types_differ():
    for first, second in itertools.combinations(EXAMPLES, 2):
        assert made_by(first) != made_by(second)


@pytest.mark.parametrize("recipe", EXAMPLES, ids=lambda recipe: type(recipe).__name__)
def test_a_pickled_tensor_is_found_under_its_original(recipe):
    tensor = made_by(recipe)
    assert pickle.loads(pickle.dumps(tensor)) in {tensor}


def test_recipes_of_different_types_are_unequal():
    for first, second in itertools.combinations(EXAMPLES, 2):
        assert first != second


def test_recipes_of_one_type_are_compared_by_their_fields():
    assert recipes.Norms(0) == recipes.Norms(0)
    assert recipes.Norms(0) != recipes.Norms(1)


def test_recipes_load_without_dataclasses():
    code = "import sys, ckptscope.core.recipes; print('dataclasses' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
