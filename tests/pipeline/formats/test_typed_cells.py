import datetime

import pyarrow as pa
import pytest

from framebank.pipeline.formats.typed_cells import fitting_types, narrowest, typed

NOON = datetime.datetime(2027, 1, 2, 12)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["9", "-50", None, "n/a", ""], [9, -50, None, None, None]),
        (["9", "12.50", "1e3"], [9.0, 12.5, 1000.0]),
        (["true", "False"], [True, False]),
        (["2027-01-02", None], [NOON.date(), None]),
        (["2027-01-02 12:00", "2027-01-02"], [NOON, NOON.replace(hour=0)]),
        (["2027-01-02T13:00:00+01:00", "2027-01-02T12:00Z"], [NOON.replace(tzinfo=datetime.UTC)] * 2),
        (['["a", "é \\" b"]', "[]", "n/a"], [["a", 'é " b'], [], None]),
        *(
            (texts, texts)
            for texts in (
                ["007", "8"],
                ["1", "9223372036854775808"],
                ["0.5", "123456789012345678"],
                ["2027-02-30"],
                ["2027-01-02T12:00Z", "2027-01-02T12:00"],
                ['["a"]', "a"],
                ['["\\ud800"]'],
                ["1\n", "2"],
                ["NA", None],
            )
        ),
    ],
)
def test_a_column_gets_the_narrowest_type_that_loses_no_value(cells, values):
    column = pa.array(cells, pa.large_string())
    found = typed(column, narrowest(fitting_types(column))).to_pylist()
    assert (found, list(map(type, found))) == (values, list(map(type, values)))
