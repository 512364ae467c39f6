"""Lists the tensors that a model class has for a config, by following its entry's rows.

    ["parameter", name, shape]         also "buffer"
    ["layer", name, kind, name, shape, ...]    a module of parameters; a shape of None is absent
    ["block", name, block]             a module whose rows are another block's
    ["list", rows, name]               its items have no names, and are numbered as they come
    ["skip"]                           an item without tensors
    ["include", name, auto class, config, whether its batch norms are frozen]
                                       a model whose rows are in that config's entry
    ["model", class, config, facts]    the block is a whole model, with ties of its own
    ["old attention"]                  diffusers also takes this block's older names

A name is a text, or `["named", formula]`. `rows.py` has the control rows.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

from ckptscope.architectures.configs import Config
from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.architectures.formulas import Variables, settings_text
from ckptscope.architectures.operations import flattened
from ckptscope.architectures.rows import Row, walk
from ckptscope.core.shapes import Shape

TOO_LARGE = "its config describes a model beyond any real one's size"
_MOST_TENSORS = 100_000  # experts are stacked, so even the largest models have a few thousand
_DEEPEST = 40  # levels of a name


class Expected(NamedTuple):
    """A tensor that a model has.

    Attributes:
        shape: None where the tables know that it exists, and not its shape.
        layer: The kind of layer whose parameter it is, such as `Linear`; or else empty.
        is_buffer: Whether it is stored, and is not a parameter.
    """

    shape: Shape | None
    layer: str = ""
    is_buffer: bool = False


class Submodel(NamedTuple):
    """A whole model within the model, or the model itself.

    Attributes:
        path: What its tensors' names start with.
        class_name: Its class.
        config: Its own config.
        facts: Its `ties`, the patterns that it `may_lack`, and those that it `ignores`.
        conversions: Those of the entry that its class is in.
    """

    path: str
    class_name: str
    config: Config
    facts: Mapping[str, Any]
    conversions: Mapping[str, Any]


class Skeleton:
    """The tensors of a model, under the names that its modules have.

    Attributes:
        tensors: In the order in which they are made.
        submodels: From the outermost.
        old_attention: The paths of the blocks whose older names diffusers takes too.

    Raises:
        NotKnownError: The tables don't cover this config.
        RefusedError: The class would refuse it.
    """

    def __init__(self, config: Config, class_name: str) -> None:
        self.tensors: dict[str, Expected] = {}
        self.submodels: list[Submodel] = []
        self.old_attention: list[str] = []
        self._add_model("", config, class_name)

    def _add_model(self, path: str, config: Config, class_name: str) -> None:
        model = config.entry.get("classes", {}).get(class_name)
        if model is None:
            raise NotKnownError(f"the tables don't cover {class_name}")
        if "part" in model:  # such as the language model of a multimodal model
            self._add_model(path, config.attribute(model["part"]), class_name)
        else:
            self._add_rows(path, config.entry["blocks"][model["block"]], config, {}, count())

    def _add_rows(
        self,
        path: str,
        rows: Sequence[Row],
        config: Config,
        counters: Variables,
        numbers: Iterator[int],
    ) -> None:
        if len(self.tensors) > _MOST_TENSORS or path.count(".") > _DEEPEST:
            raise NotKnownError(TOO_LARGE)
        for row, variables in walk(rows, config.scope, counters):
            self._add_row(path, row, config, variables, numbers)

    def _add_row(
        self, path: str, row: Row, config: Config, variables: Variables, numbers: Iterator[int]
    ) -> None:
        def value(formula: str) -> Any:
            return config.scope.evaluate(formula, variables)

        def path_of(name: str | list[str] | None) -> str:
            if name is None:
                return f"{path}{next(numbers)}"
            return f"{path}{name if isinstance(name, str) else value(name[1])}"

        match row:
            case ["layer", name, kind, *parameters]:
                layer = path_of(name)
                for own, shape in zip(parameters[::2], parameters[1::2], strict=True):
                    self._add_tensor(
                        f"{layer}.{own}", shape, config, variables, Expected(None, kind)
                    )
            case ["parameter" | "buffer" as role, name, shape]:
                blank = Expected(None, is_buffer=role == "buffer")
                self._add_tensor(path_of(name), shape, config, variables, blank)
            case ["block", name, block]:
                rows = config.entry["blocks"][block]
                self._add_rows(f"{path_of(name)}.", rows, config, variables, count())
            case ["list", rows]:
                self._add_rows(path, rows, config, variables, count())
            case ["list", rows, name]:
                self._add_rows(f"{path_of(name)}.", rows, config, variables, count())
            case ["skip"]:
                next(numbers)
            case ["include", name, auto_class, formula, is_frozen]:
                self._include(f"{path_of(name)}.", value(formula), auto_class, value(is_frozen))
            case ["model", class_name, formula, facts]:
                conversions = config.entry.get("conversions", {})
                model = Submodel(path, class_name, value(formula), value(facts), conversions)
                self.submodels.append(model)
            case ["old attention"]:
                self.old_attention.append(path)

    def _add_tensor(
        self, name: str, formula: str, config: Config, variables: Variables, blank: Expected
    ) -> None:
        try:
            sizes = config.scope.evaluate(formula, variables)
        except NotKnownError:
            if "None" in formula:  # then it is not even known whether there is such a tensor
                raise
            self.tensors[name] = blank
            return
        if sizes is None:
            return
        shape = tuple(flattened(sizes))
        if not all(isinstance(size, int) and size >= 0 for size in shape):
            settings = settings_text(config.scope.settings_in(formula, variables))
            raise RefusedError(
                f"with {settings}, {name} can't be made: its shape would be {list(shape)}"
            )
        self.tensors[name] = Expected(shape, blank.layer, blank.is_buffer)

    def _include(self, path: str, config: object, auto_class: str, has_frozen_norms: bool) -> None:
        if not isinstance(config, Config):
            raise RefusedError(f"it has no config for {path.rstrip('.')}")
        class_name = config.auto_class(auto_class)
        if class_name is None:
            raise RefusedError(f"{auto_class} has no model of the type {config.entry['name']}")
        self._add_model(path, config, class_name)
        if has_frozen_norms:
            self._freeze_batch_norms(path)

    def _freeze_batch_norms(self, path: str) -> None:
        """Make buffers of the batch norms under a path, which then count no batches."""
        counters = [name for name in self.tensors if name.endswith(".num_batches_tracked")]
        for counter in counters:
            if counter.startswith(path):
                del self.tensors[counter]
                for own in ("weight", "bias"):
                    name = counter.replace("num_batches_tracked", own)
                    self.tensors[name] = self.tensors[name]._replace(is_buffer=True)
