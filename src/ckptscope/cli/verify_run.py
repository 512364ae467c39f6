"""Declares the flags of `ckptscope verify-run`, and runs it."""

from typing import Annotated

from typer import Option

import ckptscope
from ckptscope.cli import options as shared
from ckptscope.cli.output import finish, new_session


def command(
    *,
    output_dir: Annotated[
        str, Option(metavar="DIR", help="The run's output, with its round_NNN folders.")
    ],
    run_log: Annotated[str, Option(metavar="FILE", help="The run's log.")],
    runtime_bin: Annotated[str, Option(metavar="FILE", help="The program that ran.")],
    model_dir: Annotated[str, Option(metavar="DIR", help="The model's files.")],
    model_revision: Annotated[
        str, Option(metavar="TEXT", help="The model's revision, for the report.")
    ],
    input_image: Annotated[str, Option(metavar="FILE", help="The image that the run was given.")],
    input_audio: Annotated[str, Option(metavar="FILE", help="The audio that the run was given.")],
    merged_wav: Annotated[str, Option(metavar="FILE", help="Where to write the joined audio.")],
    report: Annotated[str, Option(metavar="FILE", help="Where to write the report.")],
    platform_label: Annotated[
        str, Option(metavar="TEXT", help="Where it ran, for the report.")
    ] = "WSL CPU",
    expected_placement: Annotated[
        str, Option(metavar="NAME", help="For minicpm-o: cpu or radeon-hybrid.")
    ] = "cpu",
    process_profile: Annotated[
        str | None, Option(metavar="FILE", help="JSON with the run's exit_code.")
    ] = None,
    round_number: Annotated[
        int, Option("--round", min=0, metavar="N", help="The round to verify.")
    ] = 0,
    against: Annotated[
        str | None, Option(metavar="FILE", help="Hashes that the model's files must match.")
    ] = None,
    preset: Annotated[
        str, Option(metavar="NAME|FILE", help="What the model needs, in TOML.")
    ] = "minicpm-o",
    jobs: int | None = shared.JOBS,
    as_json: bool = shared.JSON,
) -> None:
    """Check a speech model's run, and write its report.

    \b
    Examples:
      ckptscope verify-run --output-dir out --run-log run.log \\
        --runtime-bin llama-omni-cli --model-dir model --model-revision abc123 \\
        --input-image in.jpg --input-audio in.wav \\
        --merged-wav reply.wav --report report.json
    """
    from ckptscope.views.text.verify_run import print_run

    session = new_session(jobs)
    run = ckptscope.verify_run(
        output_dir=output_dir,
        run_log=run_log,
        runtime_bin=runtime_bin,
        model_dir=model_dir,
        model_revision=model_revision,
        input_image=input_image,
        input_audio=input_audio,
        merged_wav=merged_wav,
        report=report,
        platform_label=platform_label,
        expected_placement=expected_placement,
        process_profile=process_profile,
        round_number=round_number,
        against=against,
        preset=preset,
        session=session,
    )
    finish(run, session, as_json, lambda screen: print_run(screen, run))
