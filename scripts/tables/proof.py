"""Holds an entry against the real classes, on random configs that it knows nothing of."""

import json
import math
import random
from typing import NamedTuple

from transformers.core_model_loading import revert_weight_conversion
from transformers.initialization import no_init_weights

from ckptscope.architectures import meta_device
from ckptscope.architectures.architecture import Architecture
from ckptscope.architectures.configs import Config, config_of
from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.architectures.fitting import fit
from ckptscope.architectures.lookup import CLASS_KEYS, full_config
from tables.random_configs import RandomConfigs
from tables.transformers_configs import config_class_of

WHOLE_CONFIG = "the config"  # in place of a setting, where an entry refuses what its class takes

_TRIALS = 5  # for an entry's first class
_TRIALS_OF_OTHER_HEADS = 2


def disproved(library, entry, seed=0):
    """Yield the name of each of an entry's classes that doesn't hold, and why."""
    for position, class_name in enumerate(_main_class_first(entry)):
        chance = random.Random(f"{class_name} {seed}")
        trials = _TRIALS_OF_OTHER_HEADS if position else _TRIALS
        if objection := _objection(library, entry, class_name, trials, chance):
            yield class_name, objection


def _main_class_first(entry):
    main = entry.get("auto", {}).get("AutoModel")
    traced = [name for name, model in entry.get("classes", {}).items() if model]
    return sorted(traced, key=lambda name: name != main)


def _objection(library, entry, class_name, trials, chance):
    """Return None if the class agrees on every config that is tried, and takes at least one."""
    configs = RandomConfigs(library, entry["name"], class_name, chance)
    trial = _Trial(library, entry["name"], class_name, chance)
    agreed = 0
    for number in range(trials + trials // 2):
        stated = configs.usable() if number < trials else configs.refused()
        if stated is None:
            continue
        try:
            agreed += trial.run(stated, with_loading=agreed == 0)
        except NotKnownError:
            continue
        except _DiffersError as error:
            return f"{error}, for {json.dumps(trial.simplest(stated))}"
    return None if agreed else f"it could not be tried: {configs.obstacle()}"


class _DiffersError(Exception):
    pass


def _expect(what, ours, real):
    if ours == real:
        return
    if isinstance(ours, dict) and isinstance(real, dict):
        key = next(key for key in {**ours, **real} if ours.get(key, ...) != real.get(key, ...))
        what, ours, real = f"{what} {key}", ours.get(key, "absent"), real.get(key, "absent")
    raise _DiffersError(f"{what}: the tables have {ours}, and the library {real}")


class _Trial(NamedTuple):
    library: str
    name: str
    class_name: str
    chance: random.Random

    def run(self, stated, with_loading=False):
        """Return whether both take a config, or raise _DiffersError."""
        ours, real = self._build_both(stated)
        if real is None:
            return False
        self._compare(ours, real)
        if with_loading and self.library == "transformers":
            # As it is saved, a config states what was derived before.
            ours, real = self._build_both(json.loads(self._real_config(stated).to_json_string()))
            if real is not None:
                self._compare(ours, real)
                self._compare_loading(ours, real)
        return True

    def simplest(self, stated):
        """Return a config that differs, without the changes that make no difference to that."""
        for key in list(stated):
            rest = {own: value for own, value in stated.items() if own != key}
            try:
                self.run(rest)
            except _DiffersError:
                stated = rest
            except NotKnownError:
                continue
        return stated

    def _real_config(self, stated):
        return meta_device.transformers_config({**stated, "model_type": self.name})

    def _build_both(self, stated):
        ours, refusal = None, None
        whole = {**stated, CLASS_KEYS[self.library]: self.name}
        try:
            config = config_of(self.name, stated, self.library)
            if self.library == "diffusers" and full_config(whole).entry is not config.entry:
                return None, None  # diffusers builds another class in its place
            ours = Architecture(config, self.class_name)
        except RefusedError as error:
            refusal = error
        try:
            with no_init_weights():
                real = meta_device.build(self.library, whole, self.class_name)
        except Exception as error:
            if ours is None:
                return None, None
            raise _DiffersError(f"only the library refuses it: {error!r:.200}") from None
        if ours is None:
            raise _DiffersError(f"only the tables refuse it: {refusal}")
        return ours, real

    def _compare(self, ours, real):
        state = real.state_dict()
        shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
        _expect("tensor", _known_shapes(ours.tensors, shapes), shapes)
        parameters = dict(real.named_parameters(remove_duplicate=False))
        buffers = {name: name not in parameters for name in state}
        _expect("buffer", {name: own.is_buffer for name, own in ours.tensors.items()}, buffers)
        if self.library == "transformers":
            _expect("ties", _groups(ours.ties), _groups(real.all_tied_weights_keys))

    def _compare_loading(self, ours, real):
        """Hold the names on disk against a real save, and the verdict on a loss against a load."""
        try:
            saved = revert_weight_conversion(real, real.state_dict())
        except RuntimeError:  # the class takes sizes with which it can't be saved, or be run
            raise NotKnownError from None
        shapes = {name: tuple(tensor.shape) for name, tensor in saved.items()}
        try:
            own = {name: tensor for name, (tensor, _) in ours.as_saved().items()}
        except NotKnownError:
            pass
        else:
            _expect("saved tensor", _known_shapes(own, shapes), shapes)

        del shapes[self.chance.choice(sorted(shapes))]
        try:
            result = fit(ours, shapes)
        except NotKnownError:  # which is then the verdict, and can't be wrong
            return
        arrived, _ = ours.arrivals(shapes)
        try:
            report = meta_device.load(self.library, real, shapes)
        except Exception as error:
            _expect(f"a load that raises {error!r:.200}, is faulty", result.is_faulty, True)
            return
        _expect(f"a load of {report}, is faulty", result.is_faulty, any(report[:2]))
        _expect("filled, and yet missing", sorted(arrived.keys() & {*report.missing}), [])


def _known_shapes(tensors, real):
    """Return the tables' shapes, with the real one wherever they say that they don't know."""
    return {n: real.get(n, ()) if own.shape is None else own.shape for n, own in tensors.items()}


def _groups(ties):
    groups = {}
    for pair in ties.items():
        joined = frozenset(pair).union(*(groups.get(name, ()) for name in pair))
        groups |= dict.fromkeys(joined, joined)
    return sorted(map(sorted, set(groups.values())))


def wrong_settings(entry, seed=0):
    """Return the settings whose values an entry of transformers' works out wrongly."""
    config_class = config_class_of(entry)
    chance = random.Random(f"{entry['name']} {seed}")
    configs = RandomConfigs("transformers", entry["name"], None, chance)
    wrong = {}
    usable = [configs.usable() for _ in range(_TRIALS)]
    for stated in [{}, *usable, *(configs.refused() for _ in range(_TRIALS))]:
        try:
            real = config_class.from_dict(json.loads(json.dumps(stated or {})))
        except Exception:  # that is compared where models are built
            continue
        try:
            ours = config_of(entry["name"], stated or {})
        except NotKnownError:
            continue
        except RefusedError as error:
            return {WHOLE_CONFIG: f"only the tables refuse {stated}: {error}"}
        for name in entry["config"].get("derived", ()):
            own, true = ours.values.get(name), vars(real).get(name)
            if name in ("model_type", "num_labels"):  # which are the class's
                true = getattr(real, name)
            if name not in ours.unknown and name != "per_layer_config" and not _agree(own, true):
                wrong[name] = f"the tables have {own}, and the library {true}, for {stated}"
    return wrong


def _agree(ours, real):
    if isinstance(ours, Config):
        return ours.entry["config"]["class"] == type(real).__name__
    if isinstance(ours, float) and math.isnan(ours):
        return math.isnan(real)
    return json.dumps(ours, sort_keys=True, default=sorted) == json.dumps(
        real, sort_keys=True, default=_plain
    )


def _plain(value):
    return sorted(value) if isinstance(value, set | frozenset) else repr(value)
