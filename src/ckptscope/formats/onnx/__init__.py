"""The ONNX format: one protobuf message, which is read without its weights.

`format` declares it. The other modules have three jobs:

- Listing: `reader`, which uses `graph`, `tensors` and `external`, over `protobuf` and `schema`.
- Inferring each tensor's role and name: `roles` and `recovery`, which use `neighbours`, `scopes`,
  `uses` and `operators`. `summary` words the result.
- Checking the graph: `checker`, which gives a `skeleton` to `resolution`. That uses `wiring`,
  `control_flow` and `values`. `frozen_axes` runs `worker_tasks` on the same skeleton.
"""
