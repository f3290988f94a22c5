"""A program that converts an ONNX model to a SavedModel or a GraphDef, with onnx2tf.

It runs in a process of its own, because onnx2tf prints, exits, hides the GPUs and seeds the global generators.
It imports nothing of ours, so that it starts wherever we are installed.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx2tf
import onnxruntime  # type: ignore[import-untyped]
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2


def main(source: Path, kind: str, out: Path) -> None:
    """The tensors keep their names. The input becomes batch × height × width × channels."""
    model = _with_known_shapes(source)
    [metadata], outputs = model.metadata_props, [each.name for each in model.graph.output]
    # With a fixed batch size, onnx2tf would download sample images. Ours is free.
    network = onnx2tf.convert(
        onnx_graph=model,
        output_folder_path=str(source.parent),
        not_use_onnxsim=True,
        not_use_opname_auto_generate=True,
        disable_model_save=True,
        verbosity="error",
    )
    images = tf.TensorSpec(network.input_shape, tf.float32, model.graph.input[0].name)
    frozen = convert_variables_to_constants_v2(tf.function(network).get_concrete_function(images))
    if kind == "savedmodel":
        _write_saved_model(frozen, images, outputs, out)
        (out / "assets.extra").mkdir()
        (out / "assets.extra" / f"{metadata.key}.json").write_text(metadata.value)
        return
    with tf.Graph().as_default() as graph:
        inputs = {frozen.inputs[0].name: tf.compat.v1.placeholder(images.dtype, images.shape, images.name)}
        results = [each.name for each in frozen.outputs]
        results = tf.graph_util.import_graph_def(frozen.graph.as_graph_def(), inputs, results, "network")
        for name, tensor in zip(outputs, results, strict=True):
            tf.identity(tensor, name)
        tf.constant(metadata.value, name=metadata.key)
    needed = tf.compat.v1.graph_util.extract_sub_graph(graph.as_graph_def(), [*outputs, metadata.key])
    out.write_bytes(needed.SerializeToString())


def _with_known_shapes(source: Path) -> onnx.ModelProto:
    """Returns the model with every size but the batch's as a constant, since onnx2tf finds the channels by their size.

    A traced model computes some of its sizes. They are folded for a batch of 1, and the batch is then freed again.
    """
    model, options = onnx.load(source), onnxruntime.SessionOptions()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folded := source.with_name("folded.onnx"))
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    model = onnx.shape_inference.infer_shapes(onnx.load(folded))
    graph = model.graph
    tensors = (*graph.value_info, *graph.output)
    shapes = {each.name: [dim.dim_value for dim in each.type.tensor_type.shape.dim] for each in tensors}
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}

    def replace_input(node: onnx.NodeProto, index: int, array: np.ndarray) -> None:
        node.input[index] = f"{node.name}/input{index}"
        graph.initializer.append(onnx.numpy_helper.from_array(array, node.input[index]))

    for node in graph.node:
        shape = shapes[node.output[0]]
        if node.op_type == "Reshape":
            replace_input(node, 1, np.array([-1, *shape[1:]]))
        elif node.op_type == "MatMul" and len(shape) == 4:
            # For attention's MatMul, onnx2tf would pick among orders of the axes that agree only at a batch of 1.
            node.op_type = "Einsum"
            node.attribute.append(onnx.helper.make_attribute("equation", "bhij,bhjk->bhik"))
        elif node.op_type in ("Add", "Sub", "Mul", "Div"):  # onnx2tf fails to broadcast over missing axes.
            for index, name in enumerate(node.input):
                if name in constants and constants[name].ndim:
                    replace_input(node, index, np.array(constants[name], ndmin=len(shape)))
    del graph.value_info[:]
    for end in (*graph.input, *graph.output):
        end.type.tensor_type.shape.dim[0].dim_param = "batch"
    return onnx.shape_inference.infer_shapes(model)


def _write_saved_model(frozen: Any, images: Any, outputs: list[str], out: Path) -> None:
    module = tf.Module()
    module.serve = tf.function(lambda x: dict(zip(outputs, frozen(x), strict=True)), [images], autograph=False)
    tf.saved_model.save(module, str(out), signatures=module.serve)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
