"""Reads tasks from Parquet files and Hugging Face datasets.

Arrow starts threads that never end, and a process with threads cannot safely fork workers. So the reading is done
by a helper process, which runs this module.
"""

import importlib.util
import itertools
import os
import pickle
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from msgspec import Struct

from ...protocol.errors import SetupError, missing_extra
from ...system.helper import Helper, connect_to_parent, module_command
from ...system.linux import describe_exit
from .maker import TaskRow

BATCH = 1000


class _RowBatch(Struct):
    """One message from the helper. An empty one is the last."""

    pickled: bytes = b""  # Rows may hold dates, decimals and bytes, which JSON would turn into text.
    error: str | None = None


def parquet_rows(name: str, data: bytes) -> Iterator[TaskRow]:
    if not importlib.util.find_spec("pyarrow"):
        raise missing_extra("Reading Parquet", "datasets")
    return _rows_from_helper(name, "parquet", data)


def dataset_rows(source: str) -> Iterator[TaskRow]:
    if not importlib.util.find_spec("datasets"):
        raise missing_extra(f"Reading {source} as a Hugging Face dataset", "datasets")
    return _rows_from_helper(source, "dataset", os.fsencode(source))


def _rows_from_helper(name: str, kind: str, given: bytes) -> Iterator[TaskRow]:
    helper = Helper[_RowBatch](module_command(__name__), _RowBatch, stdout=2)  # The libraries print.
    with helper.process, closing(helper.messages) as messages:
        try:
            messages.send((kind, given))
            numbers = itertools.count()
            while (batch := messages.receive()).pickled:
                yield from (TaskRow(f"{name}: row {next(numbers)}", row) for row in pickle.loads(batch.pickled))
            if batch.error:
                raise SetupError(f"cannot read {name}: {batch.error}")
        except EOFError:
            raise SetupError(f"cannot read {name}: its reader {describe_exit(helper.process.wait())}") from None
        finally:
            helper.process.kill()


def _parquet_batches(data: bytes) -> Iterator[list[dict[str, Any]]]:
    import pyarrow.parquet

    for batch in pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).iter_batches(BATCH):
        yield batch.to_pylist()


def _dataset_batches(source: str) -> Iterator[list[dict[str, Any]]]:
    """`source` is a folder, or hf:NAME[:CONFIG[:SPLIT]], where NAME may also be a folder."""
    import datasets

    datasets.disable_progress_bars()
    name, config, split = [*source[3:].split(":", 2), "", ""][:3] if source.startswith("hf:") else (source, "", "")
    name = os.path.expanduser(name)
    dataset: Any
    if any(Path(name, marker).is_file() for marker in ("state.json", "dataset_dict.json")):
        dataset = datasets.load_from_disk(name)
    else:
        dataset, split = datasets.load_dataset(name, config or None, split=split or None), ""
    if isinstance(dataset, dict):
        # Never a silent pick: training on the test split is a costly mistake.
        if split not in dataset and (split or len(dataset) != 1):
            choices = " or ".join(f"hf:{name}:{config}:{choice}" for choice in dataset)
            raise SetupError(f"name one of its splits: {choices}")
        dataset = dataset[split or next(iter(dataset))]
    for table in dataset.with_format("arrow").iter(BATCH):
        yield table.to_pylist()


def _main() -> None:
    parent = connect_to_parent(tuple[str, bytes])
    kind, given = parent.receive()
    try:
        for rows in _parquet_batches(given) if kind == "parquet" else _dataset_batches(os.fsdecode(given)):
            parent.send(_RowBatch(pickle.dumps(rows)))
        parent.send(_RowBatch())
    except Exception as error:
        parent.send(_RowBatch(error=str(error.__cause__ or error) or type(error).__name__))


if __name__ == "__main__":
    _main()
