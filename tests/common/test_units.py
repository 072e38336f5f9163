import pytest

from pulse_p2p.common import units
from pulse_p2p.errors import BadInput


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (units.parse_bytes, "10.5 MB", 10_500_000),
        (units.parse_bytes, " 2gib ", 2 << 30),
        (units.parse_bytes, "4096", 4096),
        (units.parse_rate, "20 Mb/s", 2.5e6),
        (units.parse_rate, "20mbps", 2.5e6),
        (units.parse_rate, "20 Mbit", 2.5e6),
        (units.parse_rate, "20\N{NO-BREAK SPACE}MB/s", 20e6),
        (units.parse_rate, "1 KiB/s", 1024),
        (units.parse_duration, "100ms", 0.1),
        (units.parse_duration, "1.5 h", 5400),
        (units.parse_duration, "0", 0),
        (units.parse_share, "0.5 %", 0.005),
    ],
)
def test_quantities_read_as_people_write_them(parse, text, value):
    assert parse(text) == pytest.approx(value)


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        *(
            (units.parse_bytes, text)
            for text in ("", "-1 MB", "1,5 MB", "nan", "9" * 400, "3 MB/s")
        ),
        *((units.parse_rate, text) for text in ("20", "20 M", "20 MB", "0 Mb/s")),
        *((units.parse_duration, text) for text in ("5", "5 m", "inf s")),
        *((units.parse_share, text) for text in ("0.01", "101%")),
    ],
)
def test_ambiguous_or_impossible_quantities_are_refused(parse, text):
    with pytest.raises(BadInput, match=repr(text)[:10]):
        parse(text)


def test_quantities_show_three_digits_of_a_fitting_unit():
    sizes = [units.show_bytes(size) for size in (0, 999, 999_900, 10_540_000)]
    assert sizes == ["0 B", "999 B", "1 MB", "10.5 MB"]
    assert units.show_rate(2.5e6) == "20 Mb/s"
    times = [units.show_duration(seconds) for seconds in (0, 0.25, 59, 90)]
    assert times == ["0 s", "250 ms", "59 s", "1.5 min"]
