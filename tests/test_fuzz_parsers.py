import random

import pytest

from tests import fuzz_parsers


@pytest.mark.parametrize("fuzzer", [fuzz_parsers.scanner, fuzz_parsers.options])
def test_a_seeded_slice(fuzzer):
    assert {fuzzer(random.Random(seed)) for seed in range(2000)} == {"read", "refused"}
