"""Tables in this process's memory: pandas frames, Arrow tables and dicts of arrays."""

import sys
from collections.abc import Mapping
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from tfos_app.data.arrow_columns import column_of
from tfos_app.data.columns import Batch, Unfit
from tfos_app.data.formats.arrow import check_names
from tfos_app.data.objects import Given, arrow_of
from tfos_app.data.selection import Selection
from tfos_app.errors import SpecError

# Workers divide a file by its row groups.
_GROUP_BYTES = 8 << 20


def is_table(data: object) -> bool:
    pandas = sys.modules.get("pandas")
    is_frame = pandas is not None and isinstance(data, pandas.DataFrame)
    return is_frame or isinstance(data, pa.Table | pa.RecordBatch | Mapping)


def names_in(table: Any) -> list[str]:
    names = table.column_names if isinstance(table, pa.Table | pa.RecordBatch) else list(table)
    return [name for name in names if isinstance(name, str)]


def read_table(table: Any, selection: Selection, is_utc: bool = False) -> Batch:
    """With `is_utc`, a time may have lost its zone on the way."""
    columns = _columns(table, selection)
    types = {name: values.type for name, values in columns.items() if isinstance(values, pa.Array)}
    for name, kind in selection.times_in(types).items() if selection.times and not is_utc else ():
        if getattr(kind, "tz", "") is None and getattr(selection.times.get(name), "tz", None):
            raise SpecError(
                f"column {name!r} has no time zone, and had one in training. Give it its zone, as "
                "in .dt.tz_localize(ZONE). That of toPandas is the Spark session's, and toArrow "
                "keeps it."
            )
    return selection.read(columns)


def to_arrow(table: Any, selection: Selection) -> pa.Table:
    """The columns that `selection` reads. It refuses what their types show to be unfit."""
    columns = _columns(table, selection)
    fit = {name: values for name, values in columns.items() if not isinstance(values, Unfit)}
    selection.check_types(columns | {name: values[:0] for name, values in fit.items()})
    if not len(whole := pa.table(fit)):
        raise SpecError("the data has no rows")
    return whole


def write_parquet(table: pa.Table, stream: IO[bytes]) -> None:
    rows = max(1, len(table) * _GROUP_BYTES // max(1, table.nbytes))
    try:
        pq.write_table(table, stream, rows, use_dictionary=False, write_statistics=False)
    except pa.ArrowNotImplementedError as error:
        raise SpecError(f"a column cannot be sent to the nodes: {error}. Drop it.") from None


def with_column(table: Any, name: str, values: pa.Array) -> Any:
    """A table of the same kind. The given one does not change."""
    if isinstance(table, pa.Table | pa.RecordBatch):
        return table.append_column(name, values)
    if isinstance(table, Mapping):
        return {**table, name: as_arrays(values)}
    return table.assign(**{name: values.to_pandas().to_numpy()})


def as_arrays(values: pa.Array) -> Any:
    """A NumPy array as `preprocess` would get it, or for a struct a dict of those."""
    if pa.types.is_struct(values.type):
        parts = zip(values.type, values.flatten(), strict=True)
        return {field.name: as_arrays(part) for field, part in parts}
    return Given({"": column_of("", values)})[""]


def _columns(table: Any, selection: Selection) -> dict[str, pa.Array | Unfit]:
    wanted = selection.sources_in(present := names_in(table))
    check_names(filter({*wanted}.__contains__, present))
    if single := [name for name in wanted if not _has_rows(table[name])]:
        raise SpecError(f"column {single[0]!r} must be an array or a list, with a value per row")
    columns = {name: arrow_of(name, table[name]) for name in wanted}
    if len({*map(len, columns.values())}) > 1:
        raise SpecError(
            f"the columns differ in length: { {n: len(v) for n, v in columns.items()} }"
        )
    return columns


def _has_rows(values: Any) -> bool:
    is_sized = hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0
    return is_sized and not isinstance(values, str | bytes | Mapping)
