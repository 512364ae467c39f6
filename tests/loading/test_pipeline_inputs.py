"""No output replaces a file of a pipeline that the command was given."""

import diffusers
import pytest
from builders import write


@pytest.fixture
def pipeline(tmp_path):
    unet = diffusers.UNet2DModel(
        block_out_channels=(4,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=2,
    )
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path / "pipe")
    write(tmp_path / "pipe/scheduler/notes.txt", "a file that we never read")
    return tmp_path / "pipe"


@pytest.mark.parametrize("command", ["report {0} -o", "diff {0} {0} --write-map"])
@pytest.mark.parametrize(
    "name", ["model_index.json", "scheduler/scheduler_config.json", "scheduler/notes.txt"]
)
def test_a_components_file_is_an_input(run, pipeline, command, name):
    before = (pipeline / name).read_bytes()
    arguments = [word.format(pipeline) for word in command.split()]
    outcome = run(*arguments, pipeline / name, "--force")
    assert "is an input" in outcome.err
    assert (pipeline / name).read_bytes() == before


def test_an_earlier_page_in_the_pipelines_own_folder_may_be_replaced(run, pipeline):
    page = write(pipeline / "page.html", "old")
    assert run("report", pipeline, "-o", page, "--force").code == 0
