"""What `--where` means and what it refuses, by example."""

import pytest

from framebank.errors import UsageError
from framebank.pipeline.filters import column_types
from framebank.pipeline.filters.conditions import parse_where
from tests.pipeline.filters.filtering import passing_cells, passing_rows

TABLE = [
    {"views": "5", "date": "2027-01-01", "team": "ads", "title": "Tom and Jerry", "made in": "Peru", "not seen": "1"},
    {"views": "50", "date": "2027-01-02", "team": "news", "title": "Tom", "url": "https://example.org/?a=1&views=2"},
    {"views": "500", "date": "2027-01-03", "team": "sport", "title": "A cat and a dog in Paris (2019)"},
    {"views": "n/a", "title": "[Official] trailer", "terms and conditions": "yes"},
]


@pytest.mark.parametrize(
    ("where", "passing"),
    [
        ("views>10 and views<100", [1]),
        ("views > 10 AND Views < 100", [1]),
        ("views>10&&views<100", [1]),
        ("(views>10)&(views<100)", [1]),
        ("10<views<100", [1]),
        ("100 > views ≥ 50", [1]),
        ("team=ads or 100<views<1000", [0, 2]),
        ("views between 5 and 50 and team<>ads", [1]),
        (["views>10", "views<100 or team=ads"], [1]),
        ("date>=2027-01-02 and date<2027-01-03", [1]),
        ("date>='2027-01-02' and date<'3 Jan 2027'", [1]),
        ("team=ads or team=news", [0, 1]),
        ("team==ads||team==news", [0, 1]),
        ("team!=ads and team!=news", [2, 3]),
        ("team=ads or team=news and views>100", [0]),
        ("(team=ads or team=news) and views>10", [1]),
        ("not (team=ads or team=news)", [2, 3]),
        ("views>1 and !(team=ads)", [1, 2]),
        ("views is not null and not views>10", [0]),
        ("team in ads,news", [0, 1]),
        ("team IN (ads, news) and views>10", [1]),
        ("team in ['ads','news']", [0, 1]),
        ("team in('ads',)", [0]),
        ("team not in ads, news", [2, 3]),
        ("team in (“ads”, ‘news’)", [0, 1]),  # noqa: RUF001
        ("views in 5,500 or team=news", [0, 1, 2]),
        ("team is null", [3]),
        ("views IS NULL", [3]),
        ("team=", [3]),
        ("team!= and views<100", [0, 1]),
        ("title=Tom and Jerry", [0]),
        ("title=Tom and Jerry and views<10", [0]),
        ("title=Romeo and Juliet", []),
        ("title in Tom and Jerry, Tom", [0, 1]),
        ("(title=A cat and a dog in Paris (2019) or team=ads)", [0, 2]),
        ("title=[Official] trailer", [3]),
        ("url=https://example.org/?a=1&views=2", [1]),
        ("url=https://example.org/?a=1&b=2", []),
        ("made in=Peru", [0]),
        ("made in in (Peru, Chile)", [0]),
        ("not seen=1", [0]),
        ("team=news or terms and conditions=yes", [1, 3]),
        ('"made in"=Peru', [0]),
    ],
)
def test_filters_work_as_people_type_them(where, passing):
    assert passing_rows(where, TABLE) == passing


@pytest.mark.parametrize(
    ("where", "message"),
    [
        (
            "date<yesterday",
            "'yesterday' is neither a number nor a date, so it cannot be compared with the column 'date'",
        ),
        ("views<None", "'None' is neither"),
        ("views>=2O20", "'2O20' is neither"),
        ("views!=2O20", "'2O20' cannot be compared with the column 'views', which holds numbers"),
        ("views=None", "write `views is null`"),
        ("views>2027-01-01", "'2027-01-01' cannot be compared with the column 'views'"),
        ("date>5", "'5' cannot be compared with the column 'date', which holds dates"),
        ("date!=yesterday", "'yesterday' cannot be compared with the column 'date'"),
        ("team>5", "'5' cannot be compared with the column 'team', which holds text"),
        ("team<b", "'b' is neither"),
        ("team!=ads,news", "`team not in A,B`"),
        ("team=ads or news", "`team in A,B`"),
        ("team=ads and yeer>2020", "no column 'yeer'"),
        ("views>1 and yeer>2020", "no column 'yeer'; the columns are views, date"),
        ("team!={{ team }}", "template"),
        ("team!='${TEAM}'", "template"),
        ("team=null", "v3 has an empty cell"),
        ("team!=None", "write `team is not null`"),
        ("not views>10", "v3 has 'n/a'"),
        ("views>1,000", "can be read in two ways"),
        ("date<03/05/2024", "can be read in two ways"),
    ],
)
def test_a_refusal_names_the_cause(where, message):
    with pytest.raises(UsageError) as refusal:
        passing_rows(where, TABLE)
    assert message in str(refusal.value)


REFUSED = """
date<{{ ds }} | views>10,views<100 | views>10; views<100 | views>10 views<100 | views>10 and <100 | views>10 and 100
views>10 and | and views>10 | (views>10 | views>10) | 10<views | 10<views>100 | views=>5 | views===5 | views=10-100
views!=5,50 | views not in 1,000 | views between 5 | team=ads and | team=ads,team=news | team=ads&views>1
team!=ads news | team!=ads/news | team!=ads;news | team!=ads|news | team!=(ads, news) | team!=['ads'] | team!=ad*
team=not ads | team=!ads | team=~ads | team like ad% | team!=%ad% | team contains ad | team is ads | team not in ()
team not in | team not in ads,,news | team not in (ads | team not in 'ads,news' | team not in {'ads'}
team in ads or news | team not in (ads news) | team!="ads | team!=ads" | team!="ads" "news" | team!=$TEAM | team!={team}
team!={} | team!=%s | team!=<TEAM> | team!=title | team!=ads xor team!=news | team=ads views>1 | team!=ads # old
team!=true | ads in team
"""


@pytest.mark.parametrize("where", [text for line in REFUSED.strip().splitlines() for text in line.split(" | ")])
def test_what_is_not_understood_is_refused(where):
    with pytest.raises(UsageError):
        passing_rows(where, TABLE)


@pytest.mark.parametrize(
    "where", ["", " ", [""], "x", "=1", "x=>1", "x>", "x<b", "(x>1", "{{ filter }}", [5], {"x": 1}]
)
def test_a_malformed_filter_is_refused_without_a_table(where):
    with pytest.raises(UsageError, match="`where`"):
        parse_where(where)


@pytest.mark.parametrize(
    ("where", "passing", "failing"),
    [
        ("x>=10", ["10", "1e2", "10,5", "0:11", "1,000,000"], ["9", "-20", "", "n/a", "NaN", "None"]),
        ("x>2024", ["20240305"], ["5", "7"]),
        ("x=5", ["5", "5.0"], ["50", "", "n/a"]),
        ("x=5.0", ["5"], ["5.5"]),
        ('x="5"', ["5"], ["5.0"]),
        ("x=007", ["007"], ["07", "7"]),
        ("x=7", ["7"], ["07", "007"]),
        ("x=007", [], ["7"]),
        ("x=7", [], ["007"]),
        ("x=1.10", ["1.10"], ["1.1", "1.100"]),
        ("x=1.1", ["1.1"], ["1.10"]),
        ("x<1.900", ["1.8", "1.10"], ["1.9"]),
        ("x=50E06", ["50E06"], ["5E07", "50000000"]),
        ("x between 12.5 and 12.5", ["12.5", "12.50"], ["12"]),
        ("x=12345678901234567890", ["12345678901234567890"], ["12345678901234567891"]),
        ("x=B7", [], ["12", "13", "A5"]),
        ('x>5 and x!="12 MB"', ["6"], ["5", "12 MB"]),
        ("x>1:30", ["0:01:31", "1:00:00"], ["0:01:30", "0:00:10"]),
        ("x<=2024-03-05", ["2024-03-05T23:59:00", "2024/3/4", "5.3.2024", "20240101", "2023"], ["6.3.2024"]),
        ("x>2024-03-05T12:00Z", ["2024-03-05T08:00-05:00", "3/3/2025"], ["2024-03-05T13:00+02:00"]),
        ("x>2024-03-05 12:00", ["2024-03-05 1:30 PM", "2024-03-05 12:01:00 UTC"], ["2024:03:05 12:00:00"]),
        ("x=2024", ["2024", "2024-12-31", "20240305", "03/05/2024", "Mar 2024", "20240305120000"], ["2025-01-01"]),
        ("x>2024", ["20250101"], ["20241231", "20230101.0"]),
        ("x in 2023,2024-03", ["2023-12-31", "March 5, 2024", "2023-05"], ["2024-04-01", "2022"]),
        ("x!=cat", ["dog", "", '["dog", "bird"]'], ["cat", '["dog", "cat"]', "['cat' 'dog']"]),
        ("x between 2 and 4", ["[1, 3]"], ["[1, 5]"]),
        ("x=['a', 'b']", ["['a', 'b']"], ["a"]),
        ("x=caf\u00e9", ["cafe\u0301", '["tea", "caf\u00e9"]'], ["Caf\u00e9"]),
        ("x=true", ["TRUE"], ["false"]),
        ("x=", ["", "[]"], ["a", "NA"]),
        ("x=NA", ["NA"], ["DE", ""]),
        ("x=a=b", ["a=b"], ["a"]),
        ("x=a,b", ["a,b"], ["a", "b"]),
        ('x="Heroes" live', ['"Heroes" live'], ["Heroes"]),
    ],
)
def test_cells_are_compared_by_their_columns_type(where, passing, failing):
    assert passing_cells(where, passing + failing) == passing


@pytest.mark.parametrize(
    ("where", "cells", "message"),
    [
        ("x>5", ["1", "1,000"], "v1 has '1,000'"),
        ("x>5", ["1", "12 MB"], "v1 has '12 MB' .* not a number.* x!=\"12 MB\""),
        ("x<2024-04-01", ["03/05/2024"], "v0 has '03/05/2024'"),
        ("x<2024-04-01", ["2023-01-01", "2024"], "v1 has '2024'"),
        ("x>2024", ["20240305", "20240306", "20240230"], "v2 has '20240230' .* not a date"),
        ("x>2024", ["1709640000", "1600000000"], "time stamps"),
        ("x>2024", ["202403", "202312"], "months"),
        ("x<20200601", ["2019", "2021"], "years"),
        ("x>12:30", ["09:00:00", "13:00:00"], "12:30:00 or 0:12:30"),
        ("x<1.9", ["1.8", "1.9", "1.10"], "versions"),
        ("x=1.10", ["1.1"], "v0 has '1.1'.* x=\"1.1\""),
        ("x=12.5", ["12.50", "3.00"], "v0 has '12.50'"),
        ("x!=7", ["007", "008"], "v0 has '007'"),
        ("x=1.0", ["1", "1.0", "1.1", "1.10"], "v0 has '1'"),
        ("x!='2024-03-05'", ["2024-03-05T10:00"], "v0 has"),
        ("x!=0", ["true", "false"], "holds true and false"),
        ("x is null", ["DE", "NA"], "v1 has 'NA'"),
        ("x=a and x=b", ["a and x=b", "a"], "unclear where the value"),
        ("x in Paris, Texas", ["Paris, Texas", "Paris"], "unclear where the value"),
    ],
)
def test_doubt_is_refused(where, cells, message):
    with pytest.raises(UsageError, match=message):
        passing_cells(where, cells)


def test_a_columns_name_has_any_letter_case_unless_two_columns_differ_in_it():
    assert passing_rows("SPLIT!=test", [{"Split": "test"}, {"split": "test"}, {"split": "train"}]) == [2]
    assert passing_rows("t=5", [{"t": "5", "T": "1"}, {"t": "1", "T": "5"}]) == [0]
    rows = [{"t": "5", "T": "1"}, {"T": "5"}]
    assert passing_rows('"t"=5', rows) == [0]
    with pytest.raises(UsageError, match='the columns "t" and "T"'):
        passing_rows("t=5", rows)


def test_a_column_that_every_video_has_lost_is_known_and_empty():
    assert passing_rows("team=ads or rights=revoked or until<2020", TABLE, ["rights", "until"]) == [0]


def test_all_rows_decide_the_type_and_only_tested_rows_are_quoted():
    rows = [("a", {"x": "20240305"}), ("b", {"x": "5"}), ("c", {"x": "6"}), ("d", {"x": "secret 1"})]
    assert parse_where("x>2024").bind(rows, "the table", quotable={"a"})(rows[0][1])
    with pytest.raises(UsageError, match="d has 'secret 1'"):
        parse_where("x>2024").bind(rows, "the table")


def test_a_missing_value_can_be_refused():
    for where in ("team=", "team != ", "team!= and views>1", "(views>1 or team=)", "a='x' && b=="):
        with pytest.raises(UsageError, match="a value is missing"):
            parse_where(where).require_values()
    kept = ['team!=""', "team = ads", "url=https://example.org/?page=", "key=YWJj==", 'title="a = )"', "views>=1"]
    parse_where(kept).require_values()


@pytest.mark.parametrize(
    ("write", "limit"),
    [
        (lambda count: "(" * count + "x=1" + ")" * count, 20),
        (lambda count: "x=1 or " + "not " * count + "x=1", 20),
        (lambda count: " or ".join(["x=1"] * count), 100),
        (lambda count: "x in 1,".ljust(count, "2"), 100_000),
    ],
)
def test_the_limits_are_as_stated(write, limit):
    assert passing_cells(write(limit), ["1", "3"]) == ["1"]
    for count in (limit + 1, 10 * limit):
        with pytest.raises(UsageError, match=f"at most {limit:,}"):
            passing_cells(write(count), ["1", "3"])


def test_no_distinct_cell_is_read_twice(monkeypatch):
    read, read_number = [], column_types.read_number
    monkeypatch.setattr(column_types, "read_number", lambda text: read.append(text) or read_number(text))
    rows = ((str(n), {"x": str(n % 10)}) for n in range(10_000))
    passes = parse_where("x>3 and x<6").bind(rows, "the table").by_name()
    assert [passes(str(n)) for n in range(10_000)] == [n % 10 in (4, 5) for n in range(10_000)]
    assert sorted(read) == ["3", "6"]  # the other cells are plain numbers, which are compared as an array


def test_numbers_that_round_to_one_float_keep_their_order():
    cells = ["9007199254740992", "9007199254740993", "9007199254740994", "0.1", "0.100000000000000001", "-3"]
    assert passing_cells("x>9007199254740992", cells) == cells[1:3]
    assert passing_cells("x>0.1 and x<=9007199254740993", cells) == [*cells[:2], cells[4]]
