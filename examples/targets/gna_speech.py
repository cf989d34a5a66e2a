"""A streaming keyword spotter for the GNA: a Conv over a window of frames, then a gated unit that keeps state.

python examples/targets/gna_speech.py [FOLDER]
# the same as: opt speech.onnx --target gna --state next_memory=memory --state next_history=history --strict
"""

from shared import build, run

GRAPH = """
speech (float[1, 8, 20] frames, float[1, 40] memory, float[1, 80] history)
    => (float[1, 12] keywords, float[1, 40] next_memory, float[1, 80] next_history)
    <int64[2] sizes = {40, 40}, int64[1] zero = {0}, int64[1] forty = {40}, int64[1] columns = {1}> {
    [gain] scaled = Mul(frames, gains)
    [offset] centred = Add(scaled, offsets)
    [compress] clean = Tanh(centred)
    [conv] features = Conv(clean, filters)
    [relu] active = Relu(features)
    [pool] pooled = MaxPool<kernel_shape = [2], strides = [2]>(active)
    [channels_last] by_time = Transpose<perm = [0, 2, 1]>(pooled)
    [flatten] flat = Flatten(by_time)
    [embed] embedded = MatMul(flat, embedding)

    [positive] above = Relu(embedded)
    [negate] negated = Neg(embedded)
    [negative] below = Relu(negated)
    [leak] leaked = Mul(below, slopes)
    [prelu] code = Sub(above, leaked)

    [join] joined = Concat<axis = 1>(code, memory)
    [gates] both = Gemm(joined, gate_weights, gate_bias)
    [split] gate_input, candidate_input = Split<axis = 1>(both, sizes)
    [gate] gate = Sigmoid(gate_input)
    [candidate] candidate = Tanh(candidate_input)
    [change] change = Sub(candidate, memory)
    [gated] step = Mul(gate, change)
    [update] next_memory = Add(memory, step)

    [recent] recent = Slice(history, zero, forty, columns)
    [remember] next_history = Concat<axis = 1>(next_memory, recent)
    [classify] keywords = MatMul(next_history, classes)
}
"""

if __name__ == "__main__":
    model = build(
        GRAPH,
        gains=(8, 1),
        offsets=(8, 1),
        filters=(16, 8, 5),
        embedding=(128, 24),
        slopes=(24,),
        gate_weights=(64, 80),
        gate_bias=(80,),
        classes=(80, 12),
    )
    run(model, target="gna", state={"next_memory": "memory", "next_history": "history"}, strict=True)
