import csv
import io

import pytest

from steadytrain.files.tables import write_rows


def read_back(cell):
    file = io.StringIO(newline="")
    write_rows(file, [["before", cell]])
    file.seek(0)
    ((_, found),) = csv.reader(file)
    return found


@pytest.mark.parametrize("cell", ["=1", " =1", "+A1", "-E5", "-2+3", "@SUM", "\t1", "\r=1"])
def test_a_formula_gets_an_apostrophe(cell):
    assert read_back(cell) == f"'{cell}"


@pytest.mark.parametrize("cell", ["-1", "+1", "-0,5", "-1.5e-3", -2.5, "", "-", "a=b", "a\n=1", "a\r=1"])
def test_other_cells_stay_as_they_are(cell):
    assert read_back(cell) == str(cell)
