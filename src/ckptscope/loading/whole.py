"""Opens a whole, undamaged model, for the commands that compare or combine two."""

from ckptscope.core.errors import DamageError
from ckptscope.formats.contents import Contents
from ckptscope.layouts.companions import Companions
from ckptscope.layouts.files import OpenFiles
from ckptscope.layouts.pipelines import Pipeline, component_configs, component_weights
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.options import Loading, session_of
from ckptscope.loading.targets import StateDict, open_main, pipeline_of, read_contents
from ckptscope.sources.session import Target


def open_undamaged(target: Target | StateDict, options: Loading) -> Checkpoint:
    """The main checkpoint, or a pipeline's components as one. Raises DamageError for any damage."""
    pipeline = pipeline_of(target, session_of(options))
    checkpoint = _open_pipeline(pipeline, options) if pipeline else open_main(target, options)
    try:
        checkpoint.refuse_damage()
    except BaseException:
        checkpoint.close()
        raise
    return checkpoint


def _open_pipeline(pipeline: Pipeline, options: Loading) -> Checkpoint:
    """Each tensor's name starts with its component's."""
    if pipeline.fault:
        raise DamageError(pipeline.fault)
    files, whole = OpenFiles(), Contents(str(pipeline.file.parent))
    places = {
        name: place for name in pipeline.components if (place := component_weights(pipeline, name))
    }
    try:
        for name, place in places.items():
            part = read_contents(place, files, options, alone=True)
            whole.absorb(part)
            whole.tensors += [
                tensor._replace(name=f"{name}.{tensor.name}") for tensor in part.tensors
            ]
        whole.config, whole.details["components"] = component_configs(pipeline), list(places)
        return Checkpoint(whole, Companions(None), files, options)
    except BaseException:
        files.close()
        raise
