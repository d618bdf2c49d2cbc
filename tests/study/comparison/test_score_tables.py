import csv
import io
import json

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st
from openpyxl import Workbook

from torchdrop.errors import TorchdropError
from torchdrop.study.comparison.score_tables.reading import read_scores

SPEC = "moredrop:p=0.1,alpha=1"
SCORES = {"none": {0: 0.81, 1: 0.82}, SPEC: {0: 0.83, 1: 0.845}}
RUNS = [(method, n, score) for method, seeds in SCORES.items() for n, score in seeds.items()]
LONG = f'method,seed,score\nnone,0,0.81\nnone,1,0.82\n"{SPEC}",0,0.83\n"{SPEC}",1,0.845\n'
WIDE = f'seed,none,"{SPEC}"\n0,0.81,0.83\n1,0.82,0.845\n'


@pytest.fixture
def read(tmp_path):
    def read(content, metric=None, name="scores.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_scores(path, metric)

    return read


def indexed(content, corner="", numbers="0123"):
    lines = zip([corner, *numbers], content.splitlines(), strict=False)
    return "".join(f"{number},{line}\n" for number, line in lines)


@pytest.mark.parametrize("content", [LONG, WIDE])
def test_long_and_wide_tables_read_alike(read, content):
    table = read(content)
    assert list(table.scores.items()) == list(SCORES.items())
    assert (table.metric, table.seconds, table.eval_scores, table.notes) == ("score", {}, {}, [])


@pytest.mark.parametrize(
    "content",
    [
        LONG.replace("method,seed,score", " Arm , RUN ,Accuracy"),
        LONG.replace("\n", "\r\n").encode("utf-16"),
        LONG.replace(",0,", ",0.0,").encode("utf-8-sig"),
        "Results, March\n\n" + LONG,
        "Results\n" + WIDE,
        f"spec;seed;score\nnone;0;0,81\nnone;1;0,82\n{SPEC};0;0,83\n{SPEC};1;0,845\n",
        f"seed\tnone\t{SPEC}\n0\t0,81\t0,83\n1\t0,82\t0,845\n",
        indexed(LONG.replace("score", "f1")),
        indexed(LONG.replace("score", "f1"), numbers="0101"),
        indexed(WIDE),
        indexed(WIDE, corner="Unnamed: 0"),
        WIDE.replace("\n", ",\n"),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, content):
    assert read(content).scores == SCORES


def test_json_lines_and_excel_read_as_csv_does(read):
    header = ("method", "seed", "score")
    lines = "".join(json.dumps(dict(zip(header, run, strict=True))) + "\n" for run in RUNS)
    assert read(lines, name="scores.jsonl").scores == SCORES
    book, saved = Workbook(), io.BytesIO()
    for row in [("Results",), header, *RUNS, ("Average", None, 0.826)]:
        book.active.append(row)
    book.save(saved)
    assert read(saved.getvalue(), name="scores.xlsx").scores == SCORES


@pytest.mark.parametrize(
    "content",
    [
        LONG + "Mean,,0.826\n",
        LONG + "Total,2,3.305\n",
        LONG + "Mean,,0.826\nStd,,0.01\n",
        LONG.replace("none,1,0.82\n", "none,1,0.82\nnone,mean,0.815\n"),
        WIDE + "Mean,0.815,0.8375\nStd. dev.,0.007,0.01\n",
        f'seed,none,"{SPEC}",Mean,Notes\n0,0.81,0.83,0.82,rerun\n1,0.82,0.845,0.83,\n',
    ],
)
def test_summaries_are_skipped_with_a_note(read, content):
    table = read(content)
    assert table.scores == SCORES
    assert "skipped" in table.notes[0]


@pytest.mark.parametrize("word", ["", "NaN", "nan", "FAILED", "N/A", "#N/A", "None", "-", "OOM"])
def test_a_failed_run_has_no_score(read, word):
    for content in LONG, WIDE:
        table = read(content.replace("0.82", word))
        assert table.scores["none"] == {0: 0.81, 1: None}
        assert "no score for 1 of 4 runs (row 3)" in table.notes[0]


def test_names_stay_text_and_seeds_become_numbers_where_they_can(read):
    table = read("method,seed,score\nNA,b,1\n007,-2,2\nnull,03,3\n0.10,1.5,4\n")
    assert table.scores == {"NA": {"b": 1}, "007": {-2: 2}, "null": {3: 3}, "0.10": {"1.5": 4}}
    assert read("seed;a\n1,234;1\n2 025;2\n").scores == {"a": {1234: 1, 2025: 2}}
    assert list(read("seed,NA,007\n0,1,2\n1,3,4\n").scores) == ["NA", "007"]


def test_names_that_differ_in_case_or_spaces_are_one_method(read):
    table = read("method,seed,score\nR Drop,0,1\nrdrop,1,2\nr_drop,0,3\n")
    assert table.scores == {"R Drop": {0: 1, 1: 2}, "r_drop": {0: 3}}
    assert "read 'rdrop' as the method 'R Drop'" in table.notes[0]


def test_a_point_separates_thousands_where_the_file_shows_that(read):
    assert read("seed;a\n0;1.250,5\n1;1.190\n").scores == {"a": {0: 1250.5, 1: 1190}}


def test_percentages_keep_their_scale(read):
    table = read("seed,a,b\n0,81%,83.5 %\n1,82%,84%\n")
    assert table.scores == {"a": {0: 81, 1: 82}, "b": {0: 83.5, 1: 84}}
    assert "percent" in table.notes[0]


def test_metric_picks_a_column_and_seconds_come_along(read):
    content = "method,seed,Top 1,loss,Time\na,0,0.8,0.3,12.5\nb,0,0.9,0.2,\n"
    table = read(content, "top_1")
    assert (table.metric, table.scores) == ("Top 1", {"a": {0: 0.8}, "b": {0: 0.9}})
    assert table.seconds == {"a": {0: 12.5}}
    with pytest.raises(TorchdropError, match=r"'Top 1', 'loss'\. Name the score with --metric"):
        read(content)
    assert "not 'loss'" in read(content.replace("Top 1", "score")).notes[0]


@pytest.mark.parametrize("time", ["12:30", "2025-03-01", "1740000000", "-3"])
def test_a_time_that_is_no_duration_is_left_out(read, time):
    table = read(f"method,seed,f1,time\na,0,0.8,{time}\n")
    assert (table.scores, table.seconds) == ({"a": {0: 0.8}}, {})
    assert "not plain seconds" in table.notes[0]


@pytest.mark.parametrize(
    "header", ["val_acc,test_acc", "Dev,Test", "eval/f1,test/f1", "acc (validation),acc (test)"]
)
def test_a_test_score_leads_and_its_eval_score_comes_along(read, header):
    table = read(f"method,seed,{header}\na,0,0.9,0.8\na,1,,0.7\n")
    assert table.metric == header.split(",")[1]
    assert table.scores == {"a": {0: 0.8, 1: 0.7}}
    assert table.eval_scores == {"a": {0: 0.9, 1: None}}


def test_metric_names_one_of_several_pairs_or_the_eval_score_alone(read):
    content = "method,seed,val_acc,val_f1,test_acc,test_f1\na,0,1,2,3,4\n"
    for metric in "f1", "test_f1":
        table = read(content, metric)
        assert (table.scores, table.eval_scores) == ({"a": {0: 4}}, {"a": {0: 2}})
    table = read(content, "val_f1")
    assert (table.scores, table.eval_scores) == ({"a": {0: 2}}, {})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LONG + "None,1.0,0.5\n", "row 6: 'none' has seed 1 already, in row 3"),
        (WIDE + "1,0.5,0.5\n", "row 4: 'none' has seed 1 already"),
        ("seed,a,A\n0,1,2\n", "two columns for the method 'a'"),
        (LONG.replace("0.82", "0.82 ± 0.1"), "row 3: '0.82 ± 0.1' in the column 'score' is not a"),
        (WIDE.replace("0.82", "-inf"), "row 3: '-inf' in the column 'none' is infinite"),
        (LONG.replace("0.82", "82%"), "row 2: '0.81' has no percent sign.*on every score"),
        (WIDE.replace("0.82", "82%"), "no percent sign"),
        ("seed;a;b\n0;85,2;85.125\n", "row 2: '85.125' has a point"),
        ("seed;a;b\n0;85,200;85,125\n", r"could mean 85\.2 or 85200"),
        (LONG.replace('"', ""), "row 4: it has 4 fields.*quotes"),
        (f"method,seed,score\na,0,1\n{SPEC},3,\n", "row 3: 'alpha=1' looks like the rest of"),
        (WIDE.replace('"', ""), "'alpha=1' looks like the rest of 'moredrop:p=0.1'"),
        (LONG.replace("none,1,0.82", "none,0.82"), "row 3: it ends before the column 'score'"),
        (LONG.replace("none,1", ",1"), "row 3: 'method' is empty"),
        (LONG.replace("none,1", "none,"), "row 3: 'seed' is empty"),
        (LONG.replace("none,1", "Mean,1"), "row 3: 'Mean' could be a method, or a summary"),
        ("method,score\na,1\n", "no seed column"),
        ("a,0,0.8\nb,0,0.9\n", "no seed column"),
        ("seed,score\n0,1\n", "no method column"),
        ("seed,model,top5\n0,bert,1\n", "no method column, and 'model' holds text"),
        (WIDE.replace("\n0,", "\n-,"), "row 2: '-' is not a seed"),
        ("seed,a,\n0,1,2\n", "column 2, counting from 0, has scores but no method's name"),
        ("method,seed,remark\na,0,good\n", "no column of scores"),
        ("method,seed,val_loss,test_acc\na,0,1,2\n", "several columns of numbers"),
        ("method,seed,score,Score\na,0,1,2\n", "2 columns named 'score'"),
        ("method,seed,score\na,0,failed\n", "no run with a score"),
    ],
)
def test_what_could_be_misread_is_refused(read, content, message):
    with pytest.raises(TorchdropError, match=rf"scores\.csv.*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("content", "metric", "message"),
    [(LONG, "scor", "Did you mean 'score'"), (LONG, "seed", "not name a"), (WIDE, "f1", "Leave")],
)
def test_a_metric_that_names_no_score_is_refused(read, content, metric, message):
    with pytest.raises(TorchdropError, match=message):
        read(content, metric)


@seed(0)
@given(
    methods=st.lists(
        st.sampled_from(["none", "NA", "007", SPEC, 'a "b"', "größer", "x;y"]),
        min_size=1,
        unique=True,
    ),
    seeds=st.lists(st.integers(0, 2**32), min_size=1, max_size=4, unique=True),
    is_wide=st.booleans(),
    separator=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    data=st.data(),
)
def test_what_a_csv_writer_writes_reads_back(
    read, methods, seeds, is_wide, separator, encoding, data
):
    numbers = st.floats(allow_nan=False, allow_infinity=False)
    scores = {
        method: {n: data.draw(numbers if i == 0 else numbers | st.none()) for n in seeds}
        for i, method in enumerate(methods)
    }
    if is_wide:
        rows = [["seed", *methods], *([n, *(scores[m][n] for m in methods)] for n in seeds)]
    else:
        rows = [["method", "seed", "f1"], *([m, n, scores[m][n]] for m in methods for n in seeds)]
    written = io.StringIO()
    csv.writer(written, delimiter=separator).writerows(rows)
    assert read(written.getvalue().encode(encoding)).scores == scores


@seed(0)
@given(
    header=st.sampled_from(["method,seed,score", "seed,a,b", "run,arm,val,test,time"]),
    body=st.lists(st.sampled_from([*'01,,,\n".%a-', "mean", "nan", "p=1"])).map("".join),
)
def test_any_rows_give_scores_or_a_message_naming_the_file(read, header, body):
    try:
        table = read(f"{header}\n{body}")
    except TorchdropError as error:
        assert "scores.csv" in str(error)
    else:
        assert any(s is not None for seeds in table.scores.values() for s in seeds.values())
