"""Helpers for tests of memory plans."""

import random

import numpy as np

from optimizer.io.load import load_model
from optimizer.memory.plan_file import plan_to_json
from optimizer.memory.planner import plan_memory
from optimizer.pipeline import load_target
from optimizer.testing import RUNTIME, parse, random_feeds
from optimizer.verify.plans.execute import verify_plan

TARGETS = ["cpu", "vpu", "cldnn", "gna"]
_OP_WEIGHTS = {"Neg": 2, "Add": 1, "Softmax": 1, "Pool": 2, "Concat": 3, "Identity": 1}
_OP_WEIGHTS |= {"Slice": 1, "Split": 1, "Reshape": 1, "Pad": 1}


def planned(model, target="cpu", feeds=None, state=()):
    """The plan of a model, which is first shown to execute."""
    model = parse(model) if isinstance(model, str) else model
    target = load_target(target) if isinstance(target, str) else target
    ir = load_model(model)
    plan = plan_memory(ir, target._replace(state=state))
    verify_plan(ir, plan, feeds or random_feeds(model), RUNTIME)
    return plan


def tensors(*arguments, **keywords):
    return plan_to_json(planned(*arguments, **keywords))["tensors"]


def reasons(plan):
    return " | ".join(copy.reason for copy in plan.copies)


def random_model(seed, nodes=14):
    """A graph that is dense in views, in-place ops and shared values."""
    rng = random.Random(seed)
    shapes = {"x": (1, 4, rng.choice([2, 4]), rng.choice([4, 8, 16]))}
    lines, weights = [], {}

    def ints(*numbers):
        weights[name := f"k{len(weights)}"] = np.array(numbers, np.int64)
        return name

    def resized(shape, axis, size):
        return (*shape[:axis], size, *shape[axis + 1 :])

    for index in range(nodes):
        names = list(shapes)
        a, out, axis = rng.choice(names[-rng.choice([1, 3, 9]) :]), f"t{index}", rng.choice([1, 1, 1, 1, 2, 3])
        shape = result = shapes[a]
        op = rng.choices(list(_OP_WEIGHTS), _OP_WEIGHTS.values())[0]
        cut = rng.randrange(shape[axis])
        if op == "Add":
            other = rng.choice([n for n in names if all(p in (1, q) for p, q in zip(shapes[n], shape, strict=True))])
            lines.append(f"{out} = Add({a}, {other})")
        elif op == "Pool":
            lines.append(f"{out} = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>({a})")
        elif op == "Concat":
            fitting = [n for n in names if resized(shapes[n], axis, 0) == resized(shape, axis, 0)]
            parts = [a, *rng.choices(fitting[-4:], k=rng.randrange(3))]
            rng.shuffle(parts)
            result = resized(shape, axis, sum(shapes[part][axis] for part in parts))
            lines.append(f"{out} = Concat<axis={axis}>({', '.join(parts)})")
        elif op == "Slice":
            result = resized(shape, axis, size := rng.randint(1, shape[axis] - cut))
            lines.append(f"{out} = Slice({a}, {ints(cut - shape[axis])}, {ints(cut + size)}, {ints(axis - 4)})")
        elif op == "Split" and cut:
            shapes[f"u{index}"], result = resized(shape, axis, cut), resized(shape, axis, shape[axis] - cut)
            lines.append(f"u{index}, {out} = Split<axis={axis}>({a}, {ints(cut, shape[axis] - cut)})")
        elif op == "Reshape":
            result = (1, *rng.sample(shape[1:], 3))
            lines.append(f"{out} = Reshape({a}, {ints(*result)})")
        elif op == "Pad":
            result = resized(shape, axis, shape[axis] + 3)
            lines.append(f"{out} = Pad({a}, {ints(*resized((0,) * 4, axis, 2), *resized((0,) * 4, axis, 1))})")
        else:
            lines.append(f"{out} = {op.replace('Split', 'Sin')}({a})")
        shapes[out] = result
    outputs = dict.fromkeys([out, *rng.sample(list(shapes)[1:], rng.randrange(3))])
    declared = ", ".join(f"float{list(shapes[name])} {name}" for name in outputs)
    return parse(f"g (float{list(shapes['x'])} x) => ({declared}) {{ {' '.join(lines)} }}", **weights)
