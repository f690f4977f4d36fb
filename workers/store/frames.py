"""Tensors and data frames by their contents. The pickles of equal ones differ with how they lie in memory."""

from typing import Any


def parts_of(value: Any) -> tuple[Any, ...] | None:
    """As arrays and plain values. None for any other type."""
    kind = type(value)
    take_apart = _LIBRARIES.get(str(kind.__module__).partition(".")[0])
    return take_apart(value, {base.__name__ for base in kind.__mro__}) if take_apart else None


def _torch(tensor: Any, kinds: set[str]) -> tuple[Any, ...] | None:
    if "Tensor" not in kinds or tensor.is_meta:
        return None
    import torch

    about = str(tensor.dtype), str(tensor.layout), tuple(tensor.shape), tensor.requires_grad
    tensor = tensor.detach().cpu()
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce()
        return about, tensor.indices(), tensor.values()
    tensor = (tensor.dequantize() if tensor.is_quantized else tensor).resolve_conj().resolve_neg()
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1))
    return about, flat.view(torch.uint8).numpy()


def _pandas(value: Any, kinds: set[str]) -> tuple[Any, ...] | None:
    if "DataFrame" in kinds:
        return value.columns, value.index, value.attrs, [_column(column) for _, column in value.items()]
    if "Series" in kinds:
        return value.name, value.index, value.attrs, _column(value)
    if "MultiIndex" in kinds:
        return tuple(value.get_level_values(level) for level in range(value.nlevels))
    if "RangeIndex" in kinds:
        return value.name, range(value.start, value.stop, value.step)
    return (value.name, getattr(value, "freqstr", None), _column(value)) if "Index" in kinds else None


def _column(column: Any) -> tuple[Any, ...]:
    dtype = column.dtype
    if type(dtype).__module__.startswith("numpy"):
        return (column.to_numpy(),)
    if dtype.name == "category":
        return dtype.categories, dtype.ordered, column.array.codes
    return repr(dtype), column.array.asi8 if hasattr(column.array, "asi8") else column.tolist()


def _pyarrow(value: Any, kinds: set[str]) -> tuple[Any, ...] | None:
    import pyarrow

    if kinds & {"Table", "RecordBatch"}:
        return value.column_names, value.schema.metadata, value.columns
    if not kinds & {"Array", "ChunkedArray"}:
        return None
    kind, types = value.type, pyarrow.types
    if types.is_temporal(kind) and kind.bit_width == 64:  # Python's own times lack nanoseconds
        value = value.cast(pyarrow.int64())
    is_numeric = (types.is_integer(value.type) or types.is_floating(value.type)) and not value.null_count
    return str(kind), value.to_numpy() if is_numeric else value.to_pylist()


def _polars(value: Any, kinds: set[str]) -> tuple[Any, ...] | None:
    if "DataFrame" in kinds:
        return tuple(value.get_columns())
    if "Series" not in kinds:
        return None
    return value.name, str(value.dtype), (value.to_physical() if value.dtype.is_temporal() else value).to_list()


_LIBRARIES = {"torch": _torch, "pandas": _pandas, "pyarrow": _pyarrow, "polars": _polars}
