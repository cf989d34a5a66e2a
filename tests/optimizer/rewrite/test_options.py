import pytest

from optimizer import UsageError
from optimizer.pipeline import build_pipeline, load_target


def steps(*texts):
    return build_pipeline(load_target("cpu"), texts).steps


@pytest.mark.parametrize(
    "text",
    [
        "split-conv-pool:limit=1MiB:tiles=16,8,remove-dead",
        "split-conv-pool:tiles=16/8,limit=1048576, remove-dead,",
        "Split_Conv_Pool: limit = 1 mib : tiles=[16, 8],remove-dead",
    ],
)
def test_spellings_of_one_request(text):
    first, second = steps(text)
    assert (first.options.limit, first.options.tiles, second.definition.name) == (1 << 20, (16, 8), "remove-dead")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("split-conv-pool:1MiB", "NAME:KEY=VALUE"),
        ("split-conv-pool:tiles=0", "at least 1"),
        ("split-conv-pool:tiles=", "empty"),
        ("split-conv-pool:tiles=a", "whole number"),
        ("remove-dead:x=1", "there are none"),
    ],
)
def test_refusals(text, cause):
    with pytest.raises(UsageError, match=cause):
        steps(text)
