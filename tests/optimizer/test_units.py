import pytest

from optimizer import UsageError
from optimizer.units import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("576KiB", 589_824),
        ("64 mb", 64_000_000),
        ("1.5GIB", 3 << 29),
        (" 4096 ", 4096),
        ("1_000B", 1000),
        (".5kB", 500),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "-1", "1.5", "1,5MB", "32M", "MB", "1e9", pytest.param("9" * 5000, id="endless")])
def test_what_is_unclear_is_refused(text):
    with pytest.raises(UsageError):
        parse_size(text)


def test_formatting():
    assert [format_size(size) for size in (0, 1023, 1024, 3 << 29)] == ["0 B", "1023 B", "1.0 KiB", "1.5 GiB"]
