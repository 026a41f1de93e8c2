"""A table as people save it gives the clean file's batches, or a message that names the cause."""

import csv
import datetime
import decimal
import gzip
import io
import logging
import random
import unicodedata
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

from steadytrain.contracts import Shard
from steadytrain.data.table import Table, layout, reading
from steadytrain.errors import UsageError

HEADER = ["bill length", "mass", "island", "seen", "species"]


def rows(count=40):
    draw = random.Random(0)
    return [
        [
            f"{draw.uniform(30, 60):.1f}" if at != 3 else "NA",
            str(draw.randrange(2000, 6000)),
            draw.choice(["Biscoé", "Dream, north", 'the "Rock"']),
            str(datetime.date(2024, 1, 1) + datetime.timedelta(draw.randrange(300))),
            ["Adelie", "Gentoo"][at % 2],
        ]
        for at in range(count)
    ]


def text(table=None, header=HEADER, **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n", **dialect}).writerows(
        [*filter(None, [header]), *(table or rows())]
    )
    return file.getvalue()


def changed(column, change):
    return [[change(cell) if at == column else cell for at, cell in enumerate(row)] for row in rows()]


def with_cell(row, column, cell):
    table = rows()
    table[row][column] = cell
    return table


def prepared(content, name="table.csv", **settings):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    data = Table(**{"path": name, "target": "species", "valid_fraction": 0, "batch_size": 10**6, **settings})
    data.prepare()
    return data


def contents(data):
    batch = next(data.stream("train", 0, Shard()))
    order = torch.tensor(batch.samples).argsort()
    return [tensor[order].tolist() for tensor in batch.data], data.facts() | {"training_rows": None}


def refusal(*arguments, **settings):
    with pytest.raises(UsageError) as caught:
        prepared(*arguments, **settings)
    return str(caught.value)


def european():
    return [[row[0].replace(".", ","), f"{int(row[1]):,}".replace(",", "."), *row[2:]] for row in rows()]


def dated(spelling):
    return changed(3, lambda cell: datetime.date.fromisoformat(cell).strftime(spelling))


FORMS = {
    "semicolons": text(delimiter=";"),
    "tabs": text(delimiter="\t"),
    "byte-order mark": "\ufeff" + text(),
    "crlf": text(lineterminator="\r\n"),
    "cr": text(lineterminator="\r"),
    "no last line end": text()[:-1],
    "all quoted": text(quoting=csv.QUOTE_ALL),
    "empty rows": "\n\n" + text().replace("\n", "\n\n   \n,,,,\n,\n", 5),
    "title": "\ufeffPenguins, by species\n\n" + text(),
    "padded title": "Species;;;;\r\n;;;;\r\n" + text(delimiter=";", lineterminator="\r\n"),
    "notes that name the target": "Target,species\nExported,2024-12-01\n" + text(),
    "header's case": text(header=[name.upper().replace(" ", "_") + " " for name in HEADER]),
    "columns reversed": text([row[::-1] for row in rows()], HEADER[::-1]),
    "separator at each end": text().replace("\n", ",\n"),
    "separator after rows alone": text([[*row, ""] for row in rows()]),
    "pandas' index": text([[at, *row] for at, row in enumerate(rows())], ["", *HEADER]),
    "R's row numbers": text([[at + 1, *row] for at, row in enumerate(rows())]),
    "R's row names, between spaces": text(
        [[f"bird {at}", *row] for at, row in enumerate(rows())], delimiter=" "
    ),
    "years of two digits, now and then": text(
        [
            [*row[:3], f"{row[3][8:]}/{row[3][5:7]}/{row[3][at % 2 * 2 : 4]}", row[4]]
            for at, row in enumerate(rows())
        ]
    ),
    "decimal commas": text(european(), delimiter=";"),
    "quoted thousands": text(changed(1, lambda cell: f"{int(cell):,}")),
    "day first": text(dated("%d/%m/%Y")),
    "month first": text(dated("%m/%d/%y")),
    "named months": text(dated("%d %B %Y")),
    "with a time zone": text(dated("%Y-%m-%dT02:00:00+02:00")),
    "in UTC": text(dated("%Y-%m-%d 00:00:00 UTC")),
    "one label's case": text(with_cell(0, 4, " ADELIE")),
    "decomposed accents": unicodedata.normalize("NFD", text()),
    "empty for missing": text(with_cell(3, 0, "")),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_saved_form_gives_the_clean_files_batches(form):
    assert contents(prepared(FORMS[form])) == contents(prepared(text()))


def test_other_encodings_gzip_parquet_and_no_header():
    clean = contents(prepared(text()))
    for encoding in ("cp1252", "utf-16"):
        assert "data.encoding=cp1252" in refusal(text().encode(encoding))
        assert contents(prepared(("Title\n" + text()).encode(encoding), encoding=encoding)) == clean
    assert contents(prepared(gzip.compress(text().encode()), "table.csv.gz")) == clean
    assert "data.columns" in refusal(text(header=None))
    assert (
        contents(prepared(text(header=None), columns=HEADER))
        == contents(prepared(text(), columns=HEADER))
        == clean
    )
    types = [lambda cell: None if cell == "NA" else float(cell), int, str, datetime.date.fromisoformat, str]
    columns = {
        name: [kind(row[at]) for row in rows()]
        for at, (name, kind) in enumerate(zip(HEADER, types, strict=True))
    }
    pyarrow.parquet.write_table(pa.table(columns), "table.parquet")
    assert contents(prepared(None, "table.parquet")) == clean
    columns["mass"] = [decimal.Decimal(f"0{mass}.000") for mass in columns["mass"]]
    pyarrow.parquet.write_table(pa.table(columns), "table.parquet")
    assert contents(prepared(None, "table.parquet")) == clean


def test_the_values_are_those_of_a_plain_reading():
    (inputs, targets), facts = contents(prepared(text(), ignore="seen"))
    lengths, masses = (torch.tensor([float(row[at].replace("NA", "nan")) for row in rows()]) for at in (0, 1))

    def scaled(values):
        lower, median, upper = values.nanquantile(torch.tensor([0.25, 0.5, 0.75]))
        return ((values - median) / (upper - lower) * 1.349).nan_to_num()

    islands = [[float(row[2] == one) for one in ("Biscoé", "Dream, north", 'the "Rock"')] for row in rows()]
    expected = torch.column_stack(
        [
            scaled(lengths),
            lengths.isnan(),
            torch.tensor(islands),
            scaled(masses),
        ]
    )
    torch.testing.assert_close(torch.tensor(inputs), expected)
    assert (targets, facts["class_names"], facts["input_size"]) == ([0, 1] * 20, ["Adelie", "Gentoo"], 6)


def test_a_file_read_in_many_blocks_is_the_same_and_its_lines_are_counted(monkeypatch):
    table = rows(400)
    table[5][2] = "two\nlines"
    whole = contents(prepared(text(table)))
    monkeypatch.setattr(layout, "LINE_BYTES", 512)
    assert contents(prepared("Title\n\n" + text(table))) == whole
    table[390][1] = "3750g"
    assert "table.csv, line 395, column 'mass': '3750g' is not a number" in refusal("Title\n\n" + text(table))
    assert "a line is longer than" in refusal(text(with_cell(2, 2, "x" * 600)))


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (text(with_cell(6, 0, "4O.1")), "line 8, column 'bill length': '4O.1' is not a number"),
        (text(with_cell(6, 0, "?")), "data.missing"),
        (text(with_cell(6, 0, "40,1")), "line 8, column 'bill length': '40,1'"),
        (text(with_cell(6, 1, "inf")), "'inf' is not a finite number"),
        (text(changed(1, lambda cell: f"{cell} g")), "is a number with a unit"),
        (text(changed(1, lambda cell: f"${cell}")), "line 2, column 'mass'"),
        (text(with_cell(6, 3, "2024-13-01")), "line 8, column 'seen': '2024-13-01' is not a date"),
        (text(changed(3, lambda cell: f"{cell[5:7]}/0{1 + int(cell[9]) % 9}/2024")), "data.date_format"),
        (
            text(
                [[row[1][0] + "," + row[1][1:], row[4]] for row in rows()], ["mass", "species"], delimiter=";"
            ),
            "data.decimal",
        ),
        (text([[row[1], row[4]] for row in european()], ["mass", "species"], delimiter=";"), "data.decimal"),
        (text(changed(1, lambda cell: cell if cell < "3" else "?")), "column 'mass': '?' is not a number"),
        (text() + "1,2\n", "line 42 has 2 cells"),
        (text([[*row, 1] for row in rows()]), "line 2 has 6 cells"),
        (
            text([row[:2] + row[3:] for row in rows()], HEADER[:2] + HEADER[3:]).replace(
                ",Gentoo", ',"Gentoo', 1
            ),
            "line 3: a quotation mark",
        ),
        (text(header=["mass", "Mass", *HEADER[2:]]), "two columns named 'mass'"),
        (text(header=[*HEADER[:4], "specie"]), "Did you mean 'specie'"),
        (text(changed(4, lambda cell: "0.5")), "task=regression"),
        (",".join(HEADER), "no rows"),
        ("", "empty"),
    ],
    ids=lambda value: "file" if "\n" in value else value,
)
def test_what_cannot_be_read_is_named(content, said):
    assert said in refusal(content)


def test_settings_settle_what_the_cells_leave_open():
    clean = contents(prepared(text(), features=["mass"]))
    grouped = text(changed(1, lambda cell: f"{int(cell):,}"))
    assert contents(prepared(grouped, features=["mass"], decimal="point")) == clean
    for cell, missing in ("?", "?"), ("-999.0", -999):
        assert contents(prepared(text(with_cell(3, 0, cell)), missing=[missing])) == contents(
            prepared(text())
        )
    assert (
        prepared(text(changed(1, lambda cell: cell[0])), features=["mass"], categorical="mass").facts()[
            "input_size"
        ]
        == 4
    )
    days = text(changed(3, lambda cell: f"0{1 + int(cell[9]) % 9}/{cell[5:7]}/2024"))
    iso = text(changed(3, lambda cell: f"2024-{cell[5:7]}-0{1 + int(cell[9]) % 9}"))
    assert contents(prepared(days, date_format="%d/%m/%Y")) == contents(prepared(iso))


def test_a_row_of_totals_is_no_sample(caplog):
    total = ["", sum(int(row[1]) for row in rows()), "Total", "", ""]
    settings = {"target": "mass", "target_kind": "number"}
    assert contents(prepared(text([*rows(), total]), **settings)) == contents(prepared(text(), **settings))
    assert "line 42 begins the totals" in caplog.text
    footer = [["Mean", total[1] / 40, "", "", ""], ["Sum", *total[1:]], ["", "", "Source: a survey", "", ""]]
    assert contents(prepared(text([*rows(), *footer]), **settings)) == contents(prepared(text(), **settings))


def test_a_quotation_mark_may_be_an_ordinary_character_between_tabs():
    Path("a.tsv").write_text('label\tsentence\n1\t"Hello, she said.\n0\tHe left."\n1\t"Hi" is short.\n')
    assert reading.TableFile(Path("a.tsv"), ["label"]).read().columns["sentence"].to_pylist() == [
        '"Hello, she said.',
        'He left."',
        '"Hi" is short.',
    ]


def test_identifiers_are_left_out_by_name_and_the_log_says_how_each_column_is_read(caplog):
    caplog.set_level(logging.INFO)
    table = [[f"P-{7 * at}", 1000 + 37 * at % 41, f"0{1000 + at % 2}", *row] for at, row in enumerate(rows())]
    data = prepared(text(table, ["tag", "bird_id", "postcode", *HEADER]))
    assert data.facts()["input_size"] == prepared(text(), "clean.csv").facts()["input_size"] + 2
    for said in (
        "'tag' is left out",
        "'bird_id' is left out",
        "postcode: 2 categories",
        "mass: numbers",
        "seen: dates",
    ):
        assert said in caplog.text
    assert prepared(None, features=["bird_id"]).facts()["input_size"] == 1


def test_only_the_training_rows_are_fitted():
    Path("data").mkdir()
    Path("data/Train.csv").write_text(text())
    Path("data/test.csv").write_text(text([row[:4] for row in rows()], HEADER[:4]))
    Path("data/dev.tsv").write_text(text([["1000", "9", "Anvers", "", "Gentoo"]], delimiter="\t"))
    data = prepared(None, "data", valid_fraction=None)
    assert data.splits == ["train", "valid"]
    assert contents(data) == contents(prepared(text()))
    (inputs,), _ = next(data.stream("valid", 0, Shard())).data
    assert inputs[0] > 2
    assert inputs[2:5].tolist() == [0, 0, 0]

    def training_rows(table):
        data = prepared(text(table), valid_fraction=0.25, time=HEADER[3])  # an edit moves no row in time
        return next(data.stream("valid", 0, Shard())).samples, contents(data)

    held_out, before = training_rows(rows())
    assert training_rows(with_cell(held_out[0], 1, "1e9"))[1] == before


@pytest.mark.corpora
def test_cola_loads_whole(corpora):
    columns = ["source", "label", "notation", "sentence"]
    data = prepared(
        None, str(corpora / "cola"), target="label", columns=columns, features=["source"], valid_fraction=None
    )
    assert [len(next(data.stream(split, 0, Shard())).samples) for split in data.splits] == [8551, 1043]
    path = corpora / "cola" / "in_domain_train.tsv"
    sentences = reading.TableFile(path, [], columns).read().columns["sentence"].to_pylist()
    assert sentences == [line.split("\t")[3].strip() for line in path.read_text().splitlines()]
