from typing import Annotated, Literal

from typer import Option

import ckptscope
from ckptscope.cli import options as shared
from ckptscope.cli.output import finish
from ckptscope.model.errors import UsageError
from ckptscope.views.text.screen import Screen


def command(
    target: shared.OptionalTarget = ".",
    diagnose: Annotated[
        Literal["voice"] | None,
        Option(metavar="voice", help="Show how a MagpieTTS model chooses its voice."),
    ] = None,
    checkpoint: Annotated[
        str | None, Option(metavar="PATH", help="The same as PATH --diagnose voice.")
    ] = None,
    state_key: shared.StateKey = None,
    everything: shared.All = False,
    include: shared.Include = None,
    exclude: shared.Exclude = None,
    trust_config: shared.TrustConfig = False,
    as_json: shared.AsJson = False,
) -> None:
    """Summarise a checkpoint on one screen.

    \b
    Examples:
      ckptscope inspect model.ckpt
      ckptscope inspect hf://openai-community/gpt2
      ckptscope inspect magpie.nemo --diagnose voice
    """
    if checkpoint and target != ".":
        raise UsageError("both a target and --checkpoint were given", "give one of them")
    options = shared.selection(state_key, everything, include, exclude, trust_config)
    inspection = ckptscope.inspect(checkpoint or target, **options)

    def show(screen: Screen) -> None:
        from ckptscope.views.text.inspect import print_inspection

        print_inspection(screen, inspection, show_voice=bool(diagnose or checkpoint))

    finish(inspection, options["session"], as_json, show)
