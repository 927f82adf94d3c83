"""The table of prompts and completions, gathered from the parts' text arrays."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from probestore.store.parts import TokenIndex, read_part_text
from probestore.store.selection import PartSelection

_RECORDS_SCHEMA = pa.schema(
    {
        "prompt": pa.large_string(),
        "prompt_tokens": pa.int64(),
        "own_tokens": pa.int64(),
        "completion": pa.large_string(),
        "completion_ids": pa.large_list(pa.int32()),
        "mean_logprob": pa.float64(),
        "stop_reason": pa.string(),
    }
)


def read_records(selections: Sequence[PartSelection]) -> pa.Table:
    """`selections` must cover whole parts. Without generation, the completion's columns are null."""
    tables, output_indices = [_RECORDS_SCHEMA.empty_table()], [np.empty(0, np.int64)]
    for selection in selections:
        index, text = TokenIndex.from_manifest(selection.manifest), read_part_text(selection.manifest)
        nulls = [None] * len(text.prompts)
        columns = {
            "prompt": text.prompts,
            "prompt_tokens": index.prompt_lengths,
            "own_tokens": index.prompt_lengths - index.prefix_lengths,
            "completion": text.completions or nulls,
            "completion_ids": text.completion_ids or nulls,
            "mean_logprob": text.mean_logprobs or nulls,
            "stop_reason": text.stop_reasons or nulls,
        }
        tables.append(pa.table(columns, _RECORDS_SCHEMA))
        output_indices.append(selection.output_indices)
    return pa.concat_tables(tables).take(np.argsort(np.concatenate(output_indices)))
