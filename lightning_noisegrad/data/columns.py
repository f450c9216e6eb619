"""Tables: named tensor columns whose first dimension has one row for each input."""

from collections.abc import Sequence

import torch
from torch import Tensor

Table = dict[str, Tensor]


def concatenate_tables(tables: Sequence[Table]) -> Table:
    """Return the rows of all `tables`, restricted to the columns that every table has."""
    if len(tables) == 1:
        return tables[0]
    names = [name for name in tables[0] if all(name in table for table in tables)]
    return {name: torch.cat([table[name] for table in tables]) for name in names}


def select_rows(table: Table, rows: slice | Tensor) -> Table:
    """Return `table` with every column indexed by `rows`."""
    return {name: column[rows] for name, column in table.items()}


def move_table_to_cpu(table: Table) -> Table:
    """Return `table` on the CPU, with one transfer for each dtype and device, since each blocks the host."""
    flat_columns: Table = {}
    for dtype_and_device in {(column.dtype, column.device) for column in table.values()}:
        names = [name for name, column in table.items() if (column.dtype, column.device) == dtype_and_device]
        buffer = torch.cat([table[name].flatten() for name in names]).cpu()
        sizes = [table[name].numel() for name in names]
        flat_columns.update(zip(names, buffer.split(sizes), strict=True))
    return {name: flat_columns[name].view(column.shape) for name, column in table.items()}
