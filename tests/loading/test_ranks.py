"""A save that several ranks made is one checkpoint, and one rank's file is not."""

import json
import random
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from itertools import product

import fsspec
import pytest
import torch
from runs import edit_save
from sharded import SAVES, SHARDED, assert_bit_for_bit, converted, copy_of, fault_codes, truth
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import TensorMeta
from torch.distributed.tensor.placement_types import Shard, _StridedShard

import ckptscope
from ckptscope.formats.pytorch.sharded import _shard

RANK_FILES = ("*_states.pt", "*rank*.pt", "shard-*", "*.distcp", "model_optim_rng.pt", "*.pth")


def rank_files(folder):
    if (folder / "latest").exists():
        folder = folder / (folder / "latest").read_text()
    files = {file for pattern in RANK_FILES for file in folder.rglob(pattern)}
    return sorted(file for file in files if file.stat().st_size)


def write_ranks(folder, states, name="consolidated.{:02}.pth"):
    for rank, state in enumerate(states):
        path = folder / name.format(rank)
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({key: value.clone() for key, value in state.items()}, path)
    return folder


@pytest.mark.parametrize("name", SAVES)
def test_a_save_converts_to_its_live_weights(name, tmp_path):
    assert_bit_for_bit(converted(SHARDED / name, tmp_path), truth(name))


@pytest.mark.parametrize("name", SAVES)
def test_a_save_names_its_layout_and_passes(name):
    details = ckptscope.read_manifest(SHARDED / name).details
    assert (details["layout"], details["ranks"]) == SAVES[name]
    assert fault_codes(SHARDED / name) == set()


@pytest.mark.parametrize("name", SAVES)
def test_a_save_is_read_from_afar(name, tmp_path):
    remote = fsspec.filesystem("memory")
    for file in filter(lambda path: path.is_file(), (SHARDED / name).rglob("*")):
        remote.pipe(f"/{name}/{file.relative_to(SHARDED / name)}", file.read_bytes())
    assert_bit_for_bit(converted(f"memory://{name}", tmp_path), truth(name))
    remote.rm(f"/{name}", recursive=True)


@pytest.mark.parametrize("name", [*SAVES, "flat_parameters"])
def test_losing_any_file_of_a_rank_fails(name, tmp_path):
    folder = copy_of(name, tmp_path)
    if name.startswith("hf_writer"):
        shutil.copy(SHARDED / "config/config.json", folder)
    for file in rank_files(folder):
        file.rename(tmp_path / "aside")
        assert "missing-shard" in fault_codes(folder, quick=True), file.name
        if "optimizer" not in file.parent.name:
            with pytest.raises(ckptscope.DamageError):
                converted(folder, tmp_path)
        (tmp_path / "aside").rename(file)


@pytest.mark.parametrize("name", SAVES)
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_cut_file_of_any_rank_fails(name, kept, tmp_path):
    folder = copy_of(name, tmp_path)
    for file in rank_files(folder):
        whole = file.read_bytes()
        file.write_bytes(whole[: int(kept * len(whole))])
        assert not ckptscope.check(folder, quick=True).ok, file.name
        file.write_bytes(whole)


@pytest.mark.parametrize("name", ["zero3", "dtensor"])
def test_the_values_of_a_save_that_lost_a_rank_are_not_given(name, tmp_path):
    folder = copy_of(name, tmp_path)
    rank_files(folder)[-1].unlink()
    with ckptscope.open(folder) as checkpoint, pytest.raises(ckptscope.DamageError):
        checkpoint.read(next(key for key in checkpoint if "embed" in key))


@pytest.mark.parametrize("with_config", [False, True])
def test_the_hugging_face_writers_last_rank_shows_in_the_shapes(with_config, tmp_path):
    folder = copy_of("hf_writer", tmp_path)
    for file in folder.glob("shard-00003-*"):
        file.unlink()
    if with_config:
        shutil.copy(SHARDED / "config/config.json", folder)
    assert fault_codes(folder) == {"missing-shard"}


def test_a_number_of_ranks_that_nothing_records_is_said_to_be_unchecked():
    (checked,) = ckptscope.check(SHARDED / "hf_writer_tp").checkpoints
    assert "last-rank-present" in {item.rule for item in checked.manifest.findings}


@pytest.mark.parametrize("name", ["llama2", "llama3"])
@pytest.mark.parametrize("kept", [1, 2])
def test_metas_last_ranks_show_without_a_config(name, kept, tmp_path):
    folder = copy_of(name, tmp_path)
    for file in [folder / "params.json", *rank_files(folder)[kept:]]:
        file.unlink()
    assert fault_codes(folder) == {"missing-shard"}


def test_megatrons_last_rank_shows_without_its_arguments(tmp_path):
    folder = copy_of("megatron_llama", tmp_path)
    shutil.rmtree(folder / "mp_rank_01")
    assert fault_codes(folder) == {"missing-shard"}


@pytest.mark.parametrize("name", ["zero1", "zero2", "zero3", "zero3_bf16"])
def test_any_file_of_zero_from_another_step_fails(name, tmp_path):
    folder = copy_of(name, tmp_path)
    for file in rank_files(folder):
        whole = file.read_bytes()
        shutil.copy(folder / "global_step2" / file.name, file)
        assert fault_codes(file.parent) == {"mixed-ranks"}, file.name
        with pytest.raises(ckptscope.DamageError):
            converted(folder, tmp_path)
        file.write_bytes(whole)


def test_a_rank_of_another_run_at_the_same_step_fails(tmp_path):
    folder = copy_of("zero1", tmp_path) / "global_step4"
    name = "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    shutil.copy(SHARDED / "zero2_round_robin/global_step4" / name, folder)
    assert fault_codes(folder) == {"mixed-ranks"}


@pytest.mark.parametrize("name", ["zero3", "dtensor_hsdp", "sharded_tensor", "llama3", "megatron"])
def test_one_ranks_file_in_anothers_place_does_not_pass(name, tmp_path):
    folder = copy_of(name, tmp_path)
    files = [file for file in rank_files(folder) if "model_states" not in file.name]
    shutil.copy(files[0], files[1])
    assert not ckptscope.check(folder).ok


def test_a_rank_that_an_earlier_run_left_fails(tmp_path):
    folder = copy_of("zero3", tmp_path) / "global_step4"
    name = "zero_pp_rank_3_mp_rank_00_model_states.pt"
    shutil.copy(SHARDED / "zero3_bf16/global_step4" / name, folder)
    assert fault_codes(folder) == {"mixed-ranks"}


def test_a_distributed_checkpoints_rank_from_another_step_fails(tmp_path):
    folder = copy_of("titan", tmp_path)
    shutil.copy(folder / "step-2/__1_0.distcp", folder / "step-4")
    assert fault_codes(folder / "step-4") == {"mixed-ranks"}


def test_megatrons_rank_from_another_step_fails(tmp_path):
    folder = copy_of("megatron", tmp_path)
    edit_save(rank_files(folder)[1], lambda state: state.update(iteration=1))
    assert fault_codes(folder) == {"mixed-ranks"}


@pytest.mark.parametrize(
    ("changed", "code"),
    [
        (["norm"], "replicas-differ"),
        (["norm", "layers.0.ffn_norm", "layers.0.attention_norm"], "mixed-ranks"),
    ],
)
def test_replicas_that_disagree(changed, code, tmp_path):
    folder = copy_of("llama3", tmp_path)
    edit_save(rank_files(folder)[2], lambda state: [state[f"{n}.weight"].add_(1) for n in changed])
    assert fault_codes(folder) == {code}


def test_a_conversion_warns_of_a_replica_and_takes_the_first(tmp_path):
    folder = copy_of("llama3", tmp_path)
    edit_save(rank_files(folder)[2], lambda state: state["norm.weight"].add_(1))
    (warning,) = ckptscope.convert(folder, dry_run=False, output=tmp_path / "a.npz").warnings
    assert "norm.weight" in warning
    assert_bit_for_bit(converted(folder, tmp_path), truth("llama3"))


@pytest.mark.parametrize(
    "name", ["zero3", "dtensor", "sharded_tensor", "hf_writer", "megatron", "llama2"]
)
def test_one_ranks_file_lists_and_is_not_converted(name, tmp_path):
    for file in rank_files(SHARDED / name):
        manifest = ckptscope.read_manifest(file)
        assert manifest.tensors
        assert "one-rank" in {item.code for item in manifest.findings}
        with pytest.raises(ckptscope.UsageError, match="one file of"):
            converted(file, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_the_whole_model_of_stage_two_converts_by_itself(tmp_path):
    file = shutil.copy(SHARDED / "zero2/global_step4/mp_rank_00_model_states.pt", tmp_path)
    assert (fault_codes(file), fault_codes(tmp_path)) == (set(), {"no-masters"})
    assert converted(file, tmp_path)["up.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["zero1", "zero2", "zero3", "zero3_bf16"])
def test_zeros_optimizer_state_goes_by_its_parameters_names(name):
    expected = truth(name, ".exp_avg")
    with ckptscope.open(SHARDED / name, all=True) as checkpoint:
        found = {key: checkpoint.read_torch(f"optimizer.state.{key}.exp_avg") for key in expected}
        assert checkpoint.manifest.totals.parameters == 91 + 56 + 88 + 22 + 84 + 1
    assert_bit_for_bit(found, expected)


def test_zero_says_that_it_gives_master_weights(run):
    assert "float32 master weights" in run(SHARDED / "zero3_bf16/global_step4").out


def test_listing_reads_no_values_of_a_large_save(tmp_path, bytes_read):
    states = [
        {"output.weight": torch.randn(2000, 500), "norm.weight": torch.ones(500)} for _ in "ab"
    ]
    manifest = ckptscope.read_manifest(write_ranks(tmp_path, states))
    assert manifest.tensors[0].shape == (4000, 500)
    assert sum(bytes_read) < 1_000_000


def test_flat_parameters_are_not_converted(tmp_path):
    assert fault_codes(SHARDED / "flat_parameters") == {"flat-parameters"}
    with pytest.raises(ckptscope.UsageError, match="no names"):
        converted(SHARDED / "flat_parameters", tmp_path)


def test_deepspeeds_pipeline_is_refused_by_name(tmp_path):
    assert ckptscope.check(SHARDED / "zero_pipeline").checkpoints[0].verdict == "unverified"
    with pytest.raises(ckptscope.DamageError, match="pipeline parallelism"):
        converted(SHARDED / "zero_pipeline", tmp_path)


@pytest.mark.parametrize("kind", ["pipeline", "expert"])
def test_megatrons_other_parallelism_is_refused_by_name(kind, tmp_path):
    folder = copy_of("megatron", tmp_path)
    for file in rank_files(folder):
        edit_save(file, lambda state: setattr(state["args"], f"{kind}_model_parallel_size", 2))
        file.parent.rename(f"{file.parent}_000")
    with pytest.raises(ckptscope.DamageError, match=f"with {kind} parallelism"):
        converted(folder, tmp_path)


def test_a_split_that_no_name_explains_is_refused(tmp_path):
    write_ranks(tmp_path, [{"mixer.in_proj.weight": torch.randn(8, 8)} for _ in "ab"])
    with pytest.raises(ckptscope.DamageError, match=r"how mixer\.in_proj\.weight is split"):
        converted(tmp_path, tmp_path)


def test_a_plan_that_splits_only_the_mlp(tmp_path):
    whole = truth("dtensor_tp")
    axes = {"gate_proj": 0, "up_proj": 0, "down_proj": 1}
    states = [dict(whole) for _ in range(3)]
    for (name, value), rank in product(whole.items(), range(3)):
        if (axis := axes.get(name.split(".")[-2])) is not None:
            states[rank][name] = value.chunk(3, axis)[rank]
    assert_bit_for_bit(converted(write_ranks(tmp_path / "save", states), tmp_path), whole)


def test_key_heads_that_ranks_share_are_taken_once(tmp_path):
    whole = {"wq.weight": torch.randn(8, 8), "wk.weight": torch.randn(4, 8)}
    queries, keys = whole["wq.weight"].chunk(4), whole["wk.weight"].chunk(2)
    states = [{"wq.weight": queries[rank], "wk.weight": keys[rank // 2]} for rank in range(4)]
    assert_bit_for_bit(converted(write_ranks(tmp_path / "save", states), tmp_path), whole)


def test_metas_only_file_is_a_model_by_itself(tmp_path):
    folder = write_ranks(tmp_path / "save", [truth("llama2")])
    assert_bit_for_bit(converted(folder / "consolidated.00.pth", tmp_path), truth("llama2"))


def test_narrow_attention_is_no_lost_rank_where_a_config_says_so(tmp_path):
    write_ranks(tmp_path, [{"wo.weight": torch.randn(8, 4)}])
    (tmp_path / "params.json").write_text(json.dumps({"dim": 8, "n_heads": 2, "head_dim": 2}))
    assert fault_codes(tmp_path) == set()


def test_whole_copies_that_are_named_for_ranks_stay_apart(tmp_path):
    write_ranks(tmp_path, [truth("llama2")] * 2, "model_rank{}.pt")
    assert len(ckptscope.check(tmp_path).checkpoints) == 2


@pytest.mark.parametrize("name", ["model_{}.pt", "shard-{}-of-3.pt", "weights.rank-{:03}.bin"])
def test_rank_files_of_any_name(name, tmp_path):
    for rank, file in enumerate(rank_files(SHARDED / "dtensor")):
        shutil.copy(file, tmp_path / name.format(rank))
    assert_bit_for_bit(converted(tmp_path, tmp_path), truth("dtensor"))


def test_one_of_two_saves_in_a_folder_is_named_by_its_pattern(tmp_path):
    folder = copy_of("dtensor", tmp_path)
    shutil.copytree(SHARDED / "sharded_tensor", folder, dirs_exist_ok=True)
    with pytest.raises(ckptscope.UsageError, match=r"rank\*\.pt"):
        converted(folder, tmp_path)
    assert_bit_for_bit(converted(folder / "rank*.pt", tmp_path), truth("sharded_tensor"))
    assert len(ckptscope.check(folder / "rank*.pt").checkpoints) == 1


def test_megatrons_side_file_is_no_empty_model():
    assert fault_codes(SHARDED / "megatron_dist/common.pt") == set()


def test_transformers_does_not_load_a_save_as_it_is():
    (checked,) = ckptscope.check(SHARDED / "hf_writer", loader="transformers").checkpoints
    assert checked.loads is False


@pytest.mark.parametrize("blocks", [1, 2, 3])
@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_a_ranks_indexes_are_those_that_torch_gives_it(blocks, count):
    placement = _StridedShard(0, split_factor=blocks) if blocks > 1 else Shard(0)
    for size in range(1, 30):
        shards, _ = placement._split_tensor(torch.arange(size), count, with_padding=False)
        for position, shard in enumerate(shards):
            runs = _shard([range(size)], blocks, count, position)
            assert [index for run in runs for index in run] == shard.tolist()


@pytest.mark.parametrize("name", SAVES)
def test_changed_headers_give_a_result_or_a_message(name, tmp_path):
    folder = copy_of(name, tmp_path)
    rng = random.Random(name)
    for _ in range(5):
        file = rng.choice(rank_files(folder))
        whole = file.read_bytes()
        header = whole.partition(b"PK\x07\x08")[0]
        small_numbers = [found.end() for found in re.finditer(rb"K|[\[,:]", header)]
        changed = bytearray(whole)
        changed[rng.choice([rng.choice(small_numbers), rng.randrange(len(header))])] = rng.choice(
            b"\x00\x01\x02\x05\xff019N]}"
        )
        file.write_bytes(changed)
        for command in (ckptscope.check, ckptscope.history, ckptscope.inspect):
            with suppress(ckptscope.CkptscopeError):
                command(file.parent if name.startswith("zero") else folder).to_json()
        file.write_bytes(whole)


def test_zero_3s_weights_that_are_all_an_earlier_steps_do_not_pass(tmp_path):
    folder = copy_of("zero3", tmp_path)
    for file in folder.glob("global_step2/*optim_states.pt"):
        shutil.copy(file, folder / "global_step4")
    assert fault_codes(folder / "global_step4") == {"optimizer-lags"}


def test_a_pointer_to_a_lost_save(tmp_path):
    folder = copy_of("zero1", tmp_path)
    shutil.rmtree(folder / "global_step4")
    assert fault_codes(folder) == {"stale-pointer"}
    assert ckptscope.history(folder).last_good == str(folder / "global_step2")


def test_a_tie_to_a_frozen_parameter_that_was_left_out_is_left_out_too(tmp_path):
    def as_with_a_lora(state):
        state["module"]["frozen_head.weight"] = torch.empty(0)
        state["shared_params"]["frozen_head.weight"] = "frozen_embedding.weight"

    folder = copy_of("zero3", tmp_path)
    for file in folder.glob("global_step4/*model_states.pt"):
        edit_save(file, as_with_a_lora)
    assert_bit_for_bit(converted(folder, tmp_path), truth("zero3"))


@pytest.mark.parametrize(
    "record",
    [
        lambda step: {"step": torch.tensor(step)},
        lambda step: {"train_state": {"step": step}},
        lambda step: {"iter_num": step},
    ],
    ids=["a tensor", "in a table", "another name"],
)
def test_rank_files_that_record_different_steps_fail(record, tmp_path):
    folder = copy_of("dtensor", tmp_path)
    for step, file in zip((2, 2, 6), rank_files(folder), strict=True):
        edit_save(file, lambda state, step=step: state.update(record(step)))
    assert fault_codes(folder) == {"mixed-ranks"}


def test_other_experts_under_one_name_are_not_taken_for_replicas(tmp_path):
    folder = copy_of("dtensor_tp", tmp_path)
    for rank, file in enumerate(rank_files(folder)):
        state = torch.load(file, weights_only=False)
        # It has a mesh of two ranks, and the other two hold other values.
        like = state["model.norm.weight"]
        spec = replace(like._spec, tensor_meta=TensorMeta(torch.Size([4, 2]), (2, 1), like.dtype))
        state["experts"] = DTensor(torch.full((2, 2), float(rank)), spec, requires_grad=False)
        torch.save(state, file)
    assert fault_codes(folder) == {"unknown-layout"}


def test_every_command_takes_a_pattern_of_ranks(tmp_path, run):
    for step in (1, 2):
        shutil.copytree(SHARDED / "sharded_tensor", tmp_path / f"step{step}")
    for command in ("inspect", "meta", "tree"):
        assert run(command, tmp_path / "step1/rank*.pt").code == 0
    rows = ckptscope.history(tmp_path / "step*/rank*.pt").checkpoints
    assert [(row.step, row.verdict) for row in rows] == [(1, "pass"), (2, "pass")]


@pytest.mark.parametrize("step", [torch.nan, torch.inf])
def test_a_rank_of_zero_whose_step_is_not_finite_fails(step, tmp_path):
    optimizer = {"state": {0: {"step": torch.tensor(step)}}}
    record = {"zero_stage": 3, "partition_count": 1, "optimizer_state_dict": optimizer}
    file = tmp_path / "zero_pp_rank_0_mp_rank_00_optim_states.pt"
    torch.save({"optimizer_state_dict": record}, file)
    assert fault_codes(tmp_path) == {"malformed"}
