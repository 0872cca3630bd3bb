import pytest

from framebank.errors import FramebankError, UsageError
from framebank.pipeline.formats.conditions import Condition


@pytest.mark.parametrize(
    ("test", "passing", "failing"),
    [
        ("x>=10", ["10", "1e2", "10,5", "0:11"], ["9", "-20", "", "n/a"]),
        ("x = 7", ["7", "7.0", "007"], ["70", "seven", ""]),
        ("x=12345678901234567890", ["12345678901234567890"], ["12345678901234567891"]),
        ("x<=2024-03-05", ["2024-03-05T23:59:00", "2024/3/4", "5.3.2024", "20240101"], ["2024-11-01", "6.3.2024"]),
        ("x>2024-03-05T12:00Z", ["2024-03-05T08:00-05:00"], ["2024-03-05T13:00+02:00"]),
        ("x=2024", ["2024", "2024-12-31"], ["2025-01-01"]),
        ("x!=cat", ["dog", "", '["dog", "bird"]'], ["cat", '["dog", "cat"]']),
        ("x=caf\u00e9", ["cafe\u0301", '["tea", "caf\u00e9"]'], ["Caf\u00e9"]),
        ("x=true", ["TRUE"], ["false"]),
        ("x=", [""], ["a"]),
        ("X<b", ["a"], ["c", ""]),
        ("x=a=b", ["a=b"], ["a"]),
    ],
)
def test_numbers_and_dates_are_compared_as_such(test, passing, failing):
    assert [cell for cell in passing + failing if Condition(test).holds({"x": cell}, "v")] == passing


@pytest.mark.parametrize(("test", "cell"), [("x>5", "1,000"), ("x<2024-01-01", "03/05/2024"), ("x>5", "12 MB")])
def test_an_ambiguous_cell_is_named(test, cell):
    with pytest.raises(FramebankError, match=f"v has '{cell}'"):
        Condition(test).holds({"x": cell}, "v")


@pytest.mark.parametrize("test", ["x", "=1", "x=>1", "x<>1", "x<03/05/2024", "x>"])
def test_a_malformed_test_is_a_wrong_call(test):
    with pytest.raises(UsageError, match="--where"):
        Condition(test)
