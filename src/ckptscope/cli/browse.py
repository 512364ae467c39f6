import ckptscope
from ckptscope.cli import options as shared
from ckptscope.cli.output import finish


def command(
    target: shared.OptionalTarget = ".",
    against: shared.Against = None,
    state_key: shared.StateKey = None,
    everything: shared.All = False,
    include: shared.Include = None,
    exclude: shared.Exclude = None,
    trust_config: shared.TrustConfig = False,
    jobs: shared.Jobs = None,
    as_json: shared.AsJson = False,
) -> None:
    """Move through a model's tensors and values in the terminal.

    Arrows or hjkl move, and Enter opens a branch or a tensor's values. The footer has the other
    keys. With --json it prints the folded tree instead.

    \b
    Examples:
      ckptscope browse model.gguf
      ckptscope browse finetuned/ --against base/
    """
    options = shared.selection(state_key, everything, include, exclude, trust_config, jobs)
    if as_json:
        finish(
            ckptscope.tree(target, collapse=True, **options),
            options["session"],
            True,
            lambda screen: None,
        )
    ckptscope.browse(target, against=against, **options)
