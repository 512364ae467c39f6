"""PyTorch in all its containers. Nothing from a file is executed or imported.

format     recognises a file, and `reader` hands it to the module for its container:
           `archive`, `legacy`, `exported`, `distributed`, `unpacked` or `nemo`
opcodes    interprets a pickle, which gives inert `records`
walk       lists the tensors among those, which `rebuild` makes, and keeps the rest as metadata
sharded    tells where one rank's values lie in a DTensor or a ShardedTensor
imports    judges what the pickle would have imported
"""

# A zip archive is PyTorch's if it has a member with one of these names.
ZIP_MARKS = ("data.pkl", "archive_format", "serialized_state_dict.pt")
# In a NeMo tar, a member that holds weights. The group is its folder.
NEMO_WEIGHTS = r"(?:(.*)/)?model_weights(?:\.ckpt|/\.metadata)"
# The value of the first pickle in a legacy stream.
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
