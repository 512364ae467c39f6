"""The voice section of `inspect`."""

from ckptscope.core.formatting import plural, shape_text, size_text, some_of
from ckptscope.model.nemo_voice import Voice
from ckptscope.views.text.screen import Facts, Screen, Styled, bold, dim


def print_voice(screen: Screen, voice: Voice) -> None:
    screen.line(bold(f"Voice: {voice.verdict}"))
    screen.paragraph("  ", voice.meaning)
    encoder, baked = voice.encoder, voice.baked
    facts: Facts = [
        ("State dict", f"wrapped in `{voice.wrapped_in}`" if voice.wrapped_in else "not wrapped")
    ]
    if encoder:
        counts = f"{plural(encoder.tensors, 'tensor')} · {plural(encoder.parameters, 'parameter')}"
        size = f"{counts} · {size_text(encoder.bytes)}"
        facts += [("Context encoder", size), *(("", dim(key)) for key in encoder.first_keys)]
    else:
        facts.append(("Context encoder", "none"))
    if baked:
        names = f" ({some_of(voice.speaker_names, 10)})" if voice.speaker_names else ""
        shape = shape_text(tuple(baked.shape))
        lengths = some_of([str(length) for length in baked.lengths or ()], 16) or "not stored"
        stated = "".join(
            f" · {name} = {n}"
            for name, n in (("T", baked.frames), ("D", baked.width))
            if n is not None
        )
        facts += [
            ("Baked embedding", f"{shape} · {baked.dtype} · {size_text(baked.bytes)}{stated}"),
            ("Speakers", f"{voice.speakers}{names}"),
            ("Lengths", lengths),
        ]
    else:
        facts.append(("Baked embedding", "none"))
    screen.facts(
        facts + [("Inconsistent", Styled(problem, "yellow")) for problem in voice.problems], "  "
    )
