from contextlib import suppress

import numpy as np
from onnx import TensorProto, helper, printer

from optimizer import testing
from tests import harness
from tests.fuzz import motifs


def test_values_before_a_step_keep_every_digit():
    """Every default rule has a motif, so one that rounds differently without looking for steps fails here."""
    compared = 0
    for rule, found in motifs.motifs_by_rule().items():
        for model in map(motifs.build, found):
            floats = [info for info in model.graph.output if info.type.tensor_type.elem_type == TensorProto.FLOAT]
            for info in floats:
                model.graph.node.append(helper.make_node("Floor", [info.name], [f"{info.name}_floor"]))
                model.graph.output.append(helper.make_value_info(f"{info.name}_floor", info.type))
            feeds, expected = None, None
            with suppress(Exception):  # random inputs do not suit every motif; onnxruntime's errors have no common base
                feeds = testing.random_feeds(model)
                expected = harness.run(model, feeds)
            # Where onnxruntime rounds a chain of float16 ops depends on the nodes around it.
            if floats and expected and "float16" not in printer.to_text(model):
                np.testing.assert_equal(harness.run(testing.rewrite(model, None).model, feeds), expected, rule)
                compared += 1
    assert compared > 200
