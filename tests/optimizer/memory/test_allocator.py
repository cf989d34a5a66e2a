from itertools import accumulate, combinations, islice
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optimizer.memory.allocator import Allocation, Buffer, allocate, find_overlap
from optimizer.memory.allocator.greedy import best_fit_in_time, first_fit
from optimizer.memory.allocator.problem import Effort, Problem
from optimizer.memory.allocator.search import Search
from optimizer.memory.allocator.skyline import skyline_passes

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def buffers_from(minimum):
    return st.builds(
        lambda start, length, size: Buffer(start, start + length, size),
        st.integers(-3, 15),
        st.integers(minimum, 8),
        st.integers(minimum, 20),
    )


def colliding_pairs(buffers, offsets):
    return [
        (i, j)
        for (i, a), (j, b) in combinations(enumerate(buffers), 2)
        if max(a.start, b.start) < min(a.end, b.end)
        and max(offsets[i], offsets[j]) < min(offsets[i] + a.size, offsets[j] + b.size)
    ]


def network(count, seed):
    """Mostly short lifetimes and a few long ones."""
    random = Random(seed)
    lengths = (random.randint(20, 500) if random.random() < 0.02 else random.randint(2, 5) for _ in range(count))
    return [Buffer(start, start + length, 64 * random.randint(1, 4096)) for start, length in enumerate(lengths)]


def tiled_network(stages, tiles, seed):
    """Each tile of a stage reads the three nearest tiles of the stage before."""
    random = Random(seed)
    buffers = []
    for stage in range(stages):
        channels = random.choice([16, 24, 32, 64, 96, 128])
        for time in range(stage * tiles, (stage + 1) * tiles):
            buffers.append(Buffer(time, time + tiles + 2, channels * random.randint(14, 17)))
    return buffers


def jigsaw(pieces, seed):
    """A rectangle cut into pieces, so a placement without any waste exists."""
    random = Random(seed)
    buffers = [Buffer(0, 1000, 10_000)]
    while len(buffers) < pieces:
        buffers.sort(key=lambda buffer: (buffer.end - buffer.start) * buffer.size)
        start, end, size = buffers.pop()
        if random.random() < 0.5 and end - start > 1:
            cut = random.randrange(start + 1, end)
            buffers += Buffer(start, cut, size), Buffer(cut, end, size)
        else:
            cut = random.randrange(1, size)
            buffers += Buffer(start, end, cut), Buffer(start, end, size - cut)
    return buffers


def lower_bound(buffers):
    """The most bytes that are live at once."""
    changes = sorted(change for start, end, size in buffers for change in ((start, size), (end, -size)))
    return max(accumulate((size for _, size in changes), initial=0))


def checked(buffers, **options):
    allocation = allocate(buffers, **options)
    assert find_overlap(buffers, allocation.offsets) is None
    assert min(allocation.offsets) >= 0
    assert allocation.size == max(at + buffer.size for at, buffer in zip(allocation.offsets, buffers, strict=True))
    assert allocation.lower_bound == lower_bound(buffers)
    return allocation


def test_nothing_to_place():
    assert allocate([]) == Allocation([], 0, 0)
    assert allocate([Buffer(0, 5, 0), Buffer(2, 2, 9)]) == Allocation([0, 0], 0, 0)


def test_memory_is_reused_as_soon_as_a_lifetime_ends():
    assert allocate([Buffer(0, 1, 8), Buffer(1, 2, 8)]) == Allocation([0, 0], 8, 8)


@pytest.mark.parametrize(
    ("buffers", "message"),
    [
        ([Buffer(0, 1, 1), Buffer(0, 1, -1)], "buffer 1"),
        ([Buffer(2, 1, 1)], "buffer 0"),
        ([Buffer(0, 1, 1 << 70)], "limit"),
    ],
)
def test_bad_input_is_refused(buffers, message):
    with pytest.raises(ValueError, match=message):
        allocate(buffers)


def test_find_overlap_needs_an_offset_for_each_buffer():
    with pytest.raises(ValueError, match="1 buffers but 0 offsets"):
        find_overlap([Buffer(0, 1, 1)], [])


@seeded
@given(st.lists(st.tuples(buffers_from(0), st.integers(0, 80)), max_size=10))
def test_find_overlap_agrees_with_comparing_all_pairs(placed):
    buffers, offsets = [buffer for buffer, _ in placed], [offset for _, offset in placed]
    assert find_overlap(buffers, offsets) in (colliding_pairs(buffers, offsets) or [None])


@seeded
@given(st.lists(buffers_from(0), max_size=40), st.sampled_from([1, 3, 8]))
def test_allocations_are_aligned_disjoint_and_inside_the_arena(buffers, alignment):
    padded = [buffer._replace(size=buffer.size + -buffer.size % alignment) for buffer in buffers]
    offsets, arena, bound = allocate(padded, steps=2000)
    assert not colliding_pairs(padded, offsets)
    assert all(offset >= 0 and offset % alignment == 0 for offset in offsets)
    assert all(at + size <= arena for at, (start, end, size) in zip(offsets, padded, strict=True) if start < end)
    loads = [sum(size for start, end, size in padded if start <= time < end) for time in range(-3, 24)]
    assert bound == lower_bound(padded) == max(loads)


@seeded
@given(st.lists(buffers_from(1), min_size=1, max_size=40).map(sorted))
def test_every_placer_gives_disjoint_buffers(buffers):
    problem, effort = Problem(*np.array(buffers).T), Effort()
    search = Search(problem, effort)
    assert search.run(capacity=int(problem.sizes.sum()))
    for offsets in [
        first_fit(problem, np.argsort(problem.sizes), effort),
        best_fit_in_time(problem, effort, backwards=False),
        best_fit_in_time(problem, effort, backwards=True),
        *islice(skyline_passes(problem, effort), 2),
        search.offsets,
    ]:
        assert offsets.min() == 0
        assert not colliding_pairs(buffers, offsets)


def test_search_gives_up_below_the_lower_bound():
    problem = Problem(*np.array(sorted(jigsaw(30, seed=0))).T)
    assert not Search(problem, Effort()).run(problem.lower_bound - 1)


@pytest.mark.parametrize("seed", range(4))
def test_search_closes_the_gap_that_greedy_leaves(seed):
    buffers = jigsaw(150, seed)
    assert checked(buffers, steps=0).size > 10_100
    assert checked(buffers).size <= 10_100


def test_search_is_reproducible():
    buffers = jigsaw(300, seed=1)
    assert checked(buffers, steps=3000) == checked(buffers, steps=3000)


def test_sizes_too_large_for_a_float_stay_exact():
    buffers = [buffer._replace(size=(buffer.size << 42) + 1) for buffer in jigsaw(60, seed=2)]
    allocation = checked(buffers, steps=3000)
    assert not colliding_pairs(buffers, allocation.offsets)


@pytest.mark.parametrize("seed", range(3))
def test_networks_come_within_two_percent(seed):
    for buffers in network(5000, seed), tiled_network(40, 120, seed):
        allocation = checked(buffers)
        assert allocation.size <= 1.02 * allocation.lower_bound


def test_a_hundred_thousand_buffers_with_most_of_them_live_at_once():
    nested = [Buffer(time, 100_000 - time, 1 + time % 97) for time in range(50_000)]
    temporaries = [Buffer(2 * time, 2 * time + 3, 1 + time % 89) for time in range(50_000)]
    allocation = checked(nested + temporaries)
    assert allocation.size <= 1.02 * allocation.lower_bound
