"""Saves GPT-2's weights with JAX and TensorFlow, and loads them: `frameworks.py JOB [FILE]`.

It runs in the environment that fixtures/make_ports.py describes.
"""

import sys
from pathlib import Path


def gpt2():
    from safetensors.numpy import load_file

    return load_file("gpt2.safetensors")


def keras_model():
    """An embedding and dense layers of GPT-2's size, which TFLite's converter keeps whole."""
    import keras

    inputs = keras.Input((1,), batch_size=1, dtype="int32")
    x = keras.layers.Embedding(50257, 768)(inputs)
    for _ in range(12):
        for width in (2304, 768, 3072, 768):
            x = keras.layers.Dense(width, activation="relu", bias_initializer="normal")(x)
        x = keras.layers.LayerNormalization()(x)
    return keras.Model(inputs, x)


def make_flax(path):
    from flax import serialization

    path.write_bytes(serialization.to_bytes(gpt2()))


def make_orbax(path):
    import orbax.checkpoint as ocp

    ocp.PyTreeCheckpointer().save(path.absolute(), gpt2())


def make_keras(path):
    keras_model().save(path)


def make_tensorflow(path):
    import tensorflow as tf

    variables = {name: tf.Variable(value) for name, value in gpt2().items()}
    tf.train.Checkpoint(model=variables).write(str(path / "ckpt"))


def make_tflite(path):
    import tensorflow as tf

    path.write_bytes(tf.lite.TFLiteConverter.from_keras_model(keras_model()).convert())


def load_flax(path):
    from flax import serialization

    serialization.msgpack_restore(path.read_bytes())


def load_orbax(path):
    import orbax.checkpoint as ocp

    ocp.PyTreeCheckpointer().restore(path.absolute())


def load_keras(path):
    import keras

    keras.saving.load_model(path)


def load_tensorflow(path):
    import tensorflow as tf

    tf.train.list_variables(str(path / "ckpt"))


def load_tflite(path):
    import tensorflow as tf

    tf.lite.Interpreter(str(path)).get_tensor_details()


if __name__ == "__main__":
    _, job, file = sys.argv
    globals()[job](Path(file))
