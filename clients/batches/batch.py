"""What a trainer gets for one step."""

from dataclasses import dataclass, field
from typing import Any

from ...protocol.arrays import COUNTS, numpy_for
from ...protocol.errors import SetupError
from ...protocol.tokens import Sequence
from ...protocol.trace import Trace
from .advantages import advantages_of, centre


@dataclass
class Batch:
    groups: list[list[Trace]] = field(repr=False)  # Only the members that were scored.
    metrics: dict[str, float]
    state: dict[str, Any] = field(repr=False)  # Plain JSON, for `batches(state=...)`.

    @property
    def advantages(self) -> list[list[float]]:
        """Each member's reward, less its group's mean. `arrays` has those of players and turns."""
        return [centre([trace.reward or 0.0 for trace in group]) for group in self.groups]

    def arrays(self, *, packed: bool = False, pad_id: int = 0) -> dict[str, Any]:
        """The training rows as numpy arrays: padded on the right to [rows, tokens], or packed end to end.

        docs/training.md lists the keys.
        """
        numpy = numpy_for("batch.arrays()")
        rows, origins, advantages = self._rows(numpy)
        lengths = numpy.array([len(row.token_ids) for row in rows], "i8")
        attention = numpy.arange(lengths.max(initial=0)) < lengths[:, None]

        def join(parts: list[Any], dtype: Any, padding: int = 0) -> Any:
            flat = numpy.concatenate(parts, dtype=dtype) if parts else numpy.zeros(0, dtype)
            if packed:
                return flat
            padded = numpy.full((*attention.shape, *flat.shape[1:]), padding, flat.dtype)
            padded[attention] = flat
            return padded

        arrays = {
            "token_ids": join([row.token_ids for row in rows], "i8", pad_id),
            "mask": join([row.mask.view(bool) for row in rows], bool),
            "logprobs": join([row.logprobs for row in rows], "f4"),
            "advantages": join(advantages, "f4"),
            "versions": join([row.versions for row in rows], "i8", -1),
            "positions": join([numpy.arange(length) for length in lengths], "i8"),
            "lengths": lengths,
            "rewards": numpy.array([row.reward for row in rows], "f4"),
            "group": numpy.array([group for group, _ in origins], "i8"),
            "member": numpy.array([member for _, member in origins], "i8"),
        }
        if packed:
            arrays["offsets"] = numpy.concatenate([[0], lengths.cumsum()], dtype="i4")
        else:
            arrays["attention_mask"] = attention.astype("i8")
        for name, parts in _beside_tokens(rows).items():
            if name in arrays:
                raise SetupError(f"a batch has its own {name!r}. Give the generate function's array another name.")
            is_ragged = name + COUNTS in rows[0].arrays
            arrays[name] = numpy.concatenate(parts) if is_ragged else join(parts, None)
        return arrays

    def _rows(self, numpy: Any) -> tuple[list[Sequence], list[tuple[int, int]], list[Any]]:
        """The rows that hold a sampled token, with the group and member of each, and its tokens' advantages."""
        rows, origins, advantages = [], [], []
        for number, group in enumerate(self.groups):
            for member, (trace, spans_by_row) in enumerate(zip(group, advantages_of(group), strict=True)):
                if lacks_tokens(trace):
                    raise SetupError(f"the rollouts have no token data ({trace.no_tokens}). See docs/tokens.md.")
                for row, spans in zip(trace.sequences(arrays=True), spans_by_row, strict=True):
                    if row.mask.any():
                        rows.append(row)
                        origins.append((number, member))
                        advantages.append(values := numpy.zeros(len(row.mask), "f4"))
                        for start, end, advantage in spans:
                            values[start:end] = advantage
        return rows, origins, advantages


def _beside_tokens(rows: list[Sequence]) -> dict[str, list[Any]]:
    """Each array that the rows carry beside their tokens, row by row."""
    parts = {name: [row.arrays.get(name) for row in rows] for name in {name: 0 for row in rows for name in row.arrays}}
    for name, arrays in parts.items():
        if len({None if array is None else array.shape[1:] for array in arrays}) > 1:
            raise SetupError(
                f"the array {name!r} is missing in some of the batch's rows, or has another shape there. "
                "Start all engines with the same flags."
            )
    return parts


def lacks_tokens(trace: Trace) -> bool:
    return not trace.token_rows and any(turn.trained for turn in trace.turns)
