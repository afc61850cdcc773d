"""Inputs and targets for next-token prediction."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import grain
import numpy as np
from grain.experimental import ShapeDtypeStruct

from grain_packing._src.core.arguments import check_distinct, check_integer, check_names
from grain_packing._src.core.errors import InvalidDataError
from grain_packing._src.core.feature_spec import (
    IGNORED_LABEL,
    LABELS,
    Array,
    FeatureSpec,
)
from grain_packing._src.core.interfaces import ColumnTable, ColumnTransform
from grain_packing._src.transforms import access

# Conventional features that must shift with the targets, and the argument for each.
_ARGUMENT_BY_FEATURE = {
    LABELS: "labels",
    "loss_mask": "loss_mask",
    "assistant_masks": "loss_mask",
    "completion_mask": "loss_mask",
}


# The generated repr is hashed into cache names: do not rename or reorder the fields.
@dataclasses.dataclass(eq=False)
class NextTokenTargets(grain.transforms.Map, ColumnTransform):
    """Replaces a feature with `inputs` and `targets`, offset by one token.

    Apply it before packing, so that every target is trained once and none crosses
    a document boundary.

    >>> example = NextTokenTargets("tokens", eos_id=9).map({"tokens": [1, 2, 3]})
    >>> example["inputs"], example["targets"]
    (array([1, 2, 3]), array([2, 3, 9]))

    Attributes:
        feature: The name of the feature that holds a document's tokens.
        eos_id: A token to append before shifting. At its position, each feature that
            shifts with the targets repeats its last value.
        loss_mask: A feature of non-negative per-token weights. It shifts with the
            targets.
        labels: A feature in Hugging Face's format: per token, the unshifted target,
            or -100 for no loss. It is removed, and either generates a new `loss_mask`
            or sets weights of the existing one to 0.
        with_targets: Other per-token features that shift with the targets.
        with_inputs: Other per-token features that stay aligned with the inputs.
        output_names: The names of the inputs, the targets and, optionally, the
            generated loss mask.
    """

    feature: str
    _: dataclasses.KW_ONLY
    eos_id: int | None = None
    loss_mask: str | None = None
    labels: str | None = None
    with_targets: Collection[str] = ()
    with_inputs: Collection[str] = ()
    output_names: Sequence[str] = ("inputs", "targets")

    def __post_init__(self) -> None:
        if self.eos_id is not None:
            check_integer("eos_id", self.eos_id, minimum=0)
        self._eos = access.Constant("eos_id", self.eos_id)
        self.with_targets = check_names("with_targets", self.with_targets)
        self.with_inputs = check_names("with_inputs", self.with_inputs)
        self.output_names = check_names("output_names", self.output_names)
        adds_mask = self.labels is not None and self.loss_mask is None
        if len(self.output_names) not in ((2, 3) if adds_mask else (2,)):
            raise ValueError(
                f"output_names is {self.output_names}. Pass two names, for the inputs "
                "and targets, and a third only for a loss mask generated from `labels`."
            )
        self._outputs = (*self.output_names, "loss_mask")[: 3 if adds_mask else 2]
        self._consumed = [self.feature]
        if self.labels is not None:
            self._consumed.append(self.labels)
        self._shifted = list(self.with_targets)
        if self.loss_mask is not None:
            self._shifted.append(self.loss_mask)
        retained = [*self._shifted, *self.with_inputs]
        arguments = "loss_mask, with_targets, with_inputs"
        check_distinct(f"feature, labels, {arguments}", [*self._consumed, *retained])
        check_distinct(f"{arguments} and the outputs", [*retained, *self._outputs])
        self._aligned = [*self._consumed[1:], *retained]
        self._window_key = f"{self.feature}_window_index"
        declared = (self.feature, *self._aligned)
        self._undeclared = [key for key in _ARGUMENT_BY_FEATURE if key not in declared]
        self._misuse_keys = frozenset([self._window_key, *self._undeclared])

    def map(self, element: Mapping[str, Any]) -> dict[str, Any]:
        return self._shift_tokens(element, access.ELEMENT_OPS)

    def output_spec(self, spec: Mapping[str, Any]) -> dict[str, Any]:
        result = {name: spec[name] for name in spec if name not in self._consumed}
        for name in (*self._shifted, *self.with_inputs):
            result[name] = access.make_variable_length(spec[name])
        mask = ShapeDtypeStruct((None,), np.int32)
        tokens = access.make_variable_length(spec[self.feature])
        return result | dict(zip(self._outputs, (tokens, tokens, mask)))

    def get_input_features(self) -> list[str]:
        return [self.feature, *self._aligned, *self._undeclared]

    def map_columns(self, table: ColumnTable) -> ColumnTable:
        return self._shift_tokens(table, access.COLUMN_OPS)

    def _shift_tokens(self, element: Mapping[str, Any], ops: Any) -> dict[str, Any]:
        tokens = ops.get_array(element, self.feature)
        if ops.get_entry_shape(tokens):
            self._check_unbatched(tokens, ops)
        result = dict(element)
        for name in self._aligned:
            result[name] = ops.get_array(element, name)
            ops.check_length(result[name], name, self.feature, ops.get_length(tokens))
        if not self._misuse_keys.isdisjoint(element):
            self._check_usage(element, tokens, ops)
        consumed = list(map(result.pop, self._consumed))
        access.check_names_unused(result, self._outputs)

        shifted, mask_name = self._shifted, self.loss_mask
        targets = tokens
        if self.labels is not None and mask_name is not None:
            arrays = (consumed[1], tokens, result[mask_name])
            targets, result[mask_name] = ops.map_entries(self._apply_labels, *arrays)
        elif self.labels is not None:
            mask_name = self._outputs[2]
            targets, mask = ops.map_entries(self._split_labels, consumed[1], tokens)
            result[mask_name] = mask
            shifted = [*shifted, mask_name]
        elif mask_name is not None and ops.is_signed(result[mask_name]):
            weights = result[mask_name]
            (result[mask_name],) = ops.map_entries(self._check_weights, weights)
        if self.eos_id is None:
            for name in shifted:
                result[name] = result[name][1:]
            for name in self.with_inputs:
                result[name] = result[name][:-1]
            inputs, targets = tokens[:-1], targets[1:]
        else:
            for name in shifted:
                result[name] = ops.append_entry(result[name][1:], result[name][-1:])
            inputs = tokens
            targets = ops.append_entry(targets[1:], ops.make_entry(self._eos, tokens))
        result[self._outputs[0]] = inputs
        result[self._outputs[1]] = targets
        return result

    def _check_usage(self, element: Mapping[str, Any], tokens: Any, ops: Any) -> None:
        if self.eos_id is not None and self._window_key in element:
            raise InvalidDataError(
                f"{self.feature!r} is a window, and eos_id={self.eos_id} would train a "
                "spurious EOS after each one. Apply NextTokenTargets first, then "
                f"SlidingWindows({self._outputs[0]!r}, aligned_features="
                f"[{self._outputs[1]!r}])."
            )
        length = ops.get_length(tokens)
        for name in self._undeclared:
            if name in element and ops.has_length(element[name], length):
                raise InvalidDataError(
                    f"The per-token feature {name!r} would stay unshifted, off by one. "
                    f"Pass {_ARGUMENT_BY_FEATURE[name]}={name!r} if it selects the "
                    "tokens to train on, or list it in with_targets or with_inputs."
                )

    def _check_unbatched(self, tokens: Any, ops: Any) -> None:
        shape = (1, *ops.get_entry_shape(tokens))
        if shape[1] > 1 and ops.any(ops.get_length(tokens) == 1):
            raise InvalidDataError(
                f"Feature {self.feature!r} has shape {shape}, like a batch of one text "
                "from return_tensors, but axis 0 must be the sequence. Index it with "
                "[0]. If it is one step of several codebooks, filter such elements out."
            )

    def _check_weights(self, weights: Array) -> tuple[Array]:
        if weights.size and weights.min() < 0:
            raise InvalidDataError(
                f"loss_mask={self.loss_mask!r} has the weight {weights.min()}, but "
                "weights must be non-negative. For labels in which -100 means no loss, "
                f"pass labels={self.loss_mask!r} instead."
            )
        return (weights,)

    def _split_labels(self, labels: Array, tokens: Array) -> tuple[Array, Array]:
        """Returns unshifted targets and a 0/1 loss mask. All arrays are per token."""
        has_loss = labels != IGNORED_LABEL
        return self._select_targets(labels, tokens, has_loss), has_loss.astype(np.int32)

    def _apply_labels(
        self, labels: Array, tokens: Array, weights: Array
    ) -> tuple[Array, Array]:
        """Like `_split_labels`, but the mask is `weights`, zeroed at labels of -100."""
        self._check_weights(weights)
        sizes = zip(labels.shape, weights.shape)
        if labels.ndim != weights.ndim or any(
            a != b and 1 not in (a, b) for a, b in sizes
        ):
            raise InvalidDataError(
                f"loss_mask={self.loss_mask!r} has shape {weights.shape}, but labels="
                f"{self.labels!r} has {labels.shape}. Give both the same shape."
            )
        has_loss = labels != IGNORED_LABEL
        weights = np.where(has_loss, weights, np.zeros_like(weights))
        return self._select_targets(labels, tokens, has_loss), weights

    def _select_targets(self, labels: Array, tokens: Array, has_loss: Array) -> Array:
        """Returns `labels` where `has_loss`, else `tokens`. All are `[length, ...]`."""
        if labels.shape == tokens.shape:
            # Common case: every label equals its token or -100.
            if not np.count_nonzero((labels != tokens) & has_loss):
                return tokens
            targets = np.where(has_loss, labels, tokens)
            if FeatureSpec.from_array(tokens).can_hold_values(targets):
                return targets.astype(tokens.dtype, copy=False)
        raise access.make_cast_error(self.labels, labels, self.feature, tokens)
