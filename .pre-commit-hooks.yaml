- id: ckptscope-check
  name: check model weights
  description: Check each staged checkpoint, with the config and tokenizer in its folder.
  language: python
  entry: ckptscope check
  files: |
    (?x)
      \.(safetensors|gguf|onnx|pt|pth|ckpt|nemo|keras|tflite)$
    | (^|/)(diffusion_pytorch|pytorch|adapter)_model[^/]*\.bin$
  require_serial: true # so that the shards of one model are checked once

- id: ckptscope-check-folder
  name: check a model's folder
  description: Check the folder in `args` whenever weights, a config, a tokenizer or a template change.
  language: python
  entry: ckptscope check
  files: \.(safetensors|gguf|onnx|pt|pth|ckpt|bin|json|jinja|model|txt)$
  pass_filenames: false
