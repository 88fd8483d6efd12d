"""Replaces the indices that `datasets.ClassLabel` stores with the names of their classes."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

import pyarrow as pa

from ..reviews import UserInputError

# A ClassLabel's names or, for a struct, the `ClassNames` of those fields that contain one.
ClassNames: TypeAlias = list[str] | dict[str, "ClassNames"]


def read_class_names(schema: pa.Schema) -> ClassNames:
    """From the features that `datasets` stores in the metadata of Arrow tables and Parquet files."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    return _find_class_names(metadata.get("info", {}).get("features"))


def decode_class_labels(rows: Iterable[object], class_names: ClassNames) -> Iterator[object]:
    return (_decode_value(row, class_names) for row in rows) if class_names else iter(rows)


def _find_class_names(feature: object) -> ClassNames:
    if isinstance(feature, list):  # datasets 3 stores a list feature as a list of one feature
        return _find_class_names(feature[0])
    if not isinstance(feature, dict):
        return {}
    if feature.get("_type") == "ClassLabel":
        return list(feature["names"])
    if isinstance(feature.get("_type"), str):
        return _find_class_names(feature.get("feature"))
    return {field: names for field, child in feature.items() if (names := _find_class_names(child))}


def _decode_value(value: object, class_names: ClassNames) -> object:
    if isinstance(value, list):
        return [_decode_value(item, class_names) for item in value]
    if isinstance(value, Mapping) and isinstance(class_names, dict):
        fields = class_names.keys() & value.keys()
        return {**value, **{field: _decode_value(value[field], class_names[field]) for field in fields}}
    if isinstance(value, int) and isinstance(class_names, list):
        if value >= len(class_names):
            raise UserInputError(f"the ClassLabel index {value} is outside its {len(class_names)} classes")
        return class_names[value] if value >= 0 else None  # -1 is unlabelled
    return value
