"""Reads tasks from Parquet files and Hugging Face datasets.

Arrow starts threads that never end, and a process with threads cannot safely fork workers. So the reading is done
by a child process, which runs this module and pickles the rows to a pipe.
"""

import importlib.util
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...protocol.errors import SetupError, missing_extra
from .maker import Row

BATCH = 1000


def parquet_rows(name: str, data: bytes) -> Iterator[Row]:
    if not importlib.util.find_spec("pyarrow"):
        raise missing_extra("Reading Parquet", "datasets")
    return _rows_from_child(name, "parquet", data)


def dataset_rows(source: str) -> Iterator[Row]:
    if not importlib.util.find_spec("datasets"):
        raise missing_extra(f"Reading {source} as a Hugging Face dataset", "datasets")
    return _rows_from_child(source, "dataset", os.fsencode(source))


def _rows_from_child(name: str, kind: str, given: bytes) -> Iterator[Row]:
    command = [sys.executable, "-P", "-m", __name__, kind]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdin and child.stdout
        try:
            with child.stdin:
                child.stdin.write(given)
            index = 0
            while (batch := pickle.load(child.stdout)) is not None:
                if isinstance(batch, str):
                    raise SetupError(f"cannot read {name}: {batch}")
                for row in batch:
                    yield Row(f"{name}: row {index}", row)
                    index += 1
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise SetupError(f"cannot read {name}: its reader ended with status {child.wait()}") from None
        finally:
            child.kill()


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
    with os.fdopen(os.dup(1), "wb") as pipe:
        os.dup2(2, 1)  # The libraries print.
        given = sys.stdin.buffer.read()
        try:
            for batch in _parquet_batches(given) if sys.argv[1] == "parquet" else _dataset_batches(os.fsdecode(given)):
                pickle.dump(batch, pipe)
            pickle.dump(None, pipe)
        except Exception as error:
            pickle.dump(str(error.__cause__ or error) or type(error).__name__, pipe)


if __name__ == "__main__":
    _main()
