"""Runs of zeros in a file that is read from a server, where the probes run on threads."""

import numpy as np
import pytest
from builders import write
from safetensors.numpy import save

import ckptscope

MIB = 1 << 20


@pytest.mark.parametrize("jobs", [1, 2])
def test_each_hole_in_a_remote_file_is_found_once(server, jobs):
    data = bytearray(save({"fc.weight": np.full((1536, 4096), 0.1, np.float32)}))
    for hole in (slice(MIB + 5000, 11 * MIB + 5000), slice(-MIB, None)):
        data[hole] = bytes(len(data[hole]))
    write(server.root / "a.safetensors", bytes(data))
    session = ckptscope.Session(jobs=jobs)
    (checked,) = ckptscope.check(f"{server.url}/a.safetensors", session=session).checkpoints
    at_end, within = (item.message for item in checked.faults if item.rule == "no-holes")
    assert "it ends in 1.0 MiB of zeros" in at_end
    assert "it has 10.0 MiB of zeros" in within
