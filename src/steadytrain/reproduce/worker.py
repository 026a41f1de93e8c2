"""The entry point of a separate process that reruns one stretch, with other code or another number of processes."""

import importlib
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from steadytrain.errors import UsageError
from steadytrain.files.io import read_json, write_json
from steadytrain.runs import RunFolder, migrate
from steadytrain.runs.code import KeptCode, code_in_use, switch_to


def main(order_file: Path) -> None:
    """Reruns the `Order` in a JSON file, and replaces that file's contents with the result or the error."""
    contents = read_json(order_file)
    if contents["code"] is not None and not code_in_use():
        kept = KeptCode.read(RunFolder(contents["order"]["run"]), contents["code"])
        switch_to(kept)
        importlib.import_module(migrate.rerun_worker_among(kept.files)).main(order_file)
        return
    # These imports wait until the code is chosen, or the kept code would have to import them all again.
    from steadytrain.hardware.processes import connect, disconnect, end_with
    from steadytrain.launch.console import log_to_console
    from steadytrain.launch.script import load_script
    from steadytrain.reproduce.rerun import Order, rerun_stretch

    log_to_console(os.environ.get("RANK", "0") == "0")
    end_with(contents["sender"])
    processes = connect()
    try:
        result = rerun_stretch(Order(**contents["order"]), load_script().build, processes)
        answer: dict[str, Any] = {"result": asdict(result)}
    except UsageError as error:
        answer = {"error": str(error)}
    if processes.is_main:
        write_json(order_file, answer)
    disconnect()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
