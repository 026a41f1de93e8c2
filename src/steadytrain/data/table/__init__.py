"""Tables: finding a file's layout, typing its columns, and turning rows into batches."""

from steadytrain.errors import import_extra

import_extra("pyarrow", "table", "data=table")

from steadytrain.data.table.cola import CoLA  # noqa: E402
from steadytrain.data.table.table import Table  # noqa: E402

__all__ = ["CoLA", "Table"]
