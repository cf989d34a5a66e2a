import pytest

from optimizer.errors import UsageError
from optimizer.io.load import load_model
from optimizer.pipeline import load_target
from optimizer.targets.state import with_state
from optimizer.testing import parse

MODEL = """g (float[N,4] memory, float[M,4] other, int64[N,4] ids, float[N,5] wide, seq(float) list)
    => (float[N,4] next, float[?,4] longer) <float[1,4] row = {0, 0, 0, 0}> {
    next = Relu(memory)  longer = Concat<axis=0>(memory, row) }"""


def declare(*pairs):
    return with_state(load_target("gna"), load_model(parse(MODEL)), pairs).state


def test_pairs_are_kept_once_each():
    assert declare(("next", "memory"), ("next", "memory")) == (("next", "memory"),)


def test_unrelated_dynamic_sizes_may_be_equal():
    assert declare(("next", "other")) == (("next", "other"),)


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([("nxt", "memory")], "did you mean 'next'"),
        ([("next", "memry")], "did you mean 'memory'"),
        ([("memory", "next")], "write next=memory"),
        ([("next", "ids")], "float32 but the input is int64"),
        ([("next", "wide")], "has shape"),
        ([("longer", "memory")], "has shape"),
        ([("next", "list")], "must be a tensor"),
        ([("next", "memory"), ("next", "other")], "already in the pair next=memory"),
    ],
)
def test_mistakes(pairs, message):
    with pytest.raises(UsageError, match=f"^--state .*{message}"):
        declare(*pairs)
