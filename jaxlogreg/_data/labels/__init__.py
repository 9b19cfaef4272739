"""The outcome: from the caller's labels to classes, and to what a likelihood gets."""

from jaxlogreg._data.labels.classes import (
    FEW_CLASSES,
    Encode,
    LabelSummary,
    are_shares,
    classes_of,
    for_transform,
    have_weight,
    merged,
    outcomes,
    shares,
    summarise,
)

__all__ = [
    "FEW_CLASSES",
    "Encode",
    "LabelSummary",
    "are_shares",
    "classes_of",
    "for_transform",
    "have_weight",
    "merged",
    "outcomes",
    "shares",
    "summarise",
]
