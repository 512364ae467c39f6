"""Saves that several ranks made, each of which holds a piece of most tensors.

layout         the base of `zero`, `megatron`, `consolidated`, `hf_writer` and `rank_files`
files          reads the ranks' files, and reports those that are lost or out of place
joining        makes one lazy tensor of its pieces
zero_*         where ZeRO keeps each parameter, and what its files record
splits         finds out how a tensor-parallel save is split, which it doesn't record
megatron_dist  gives Megatron's distributed checkpoint its model's own names
"""
