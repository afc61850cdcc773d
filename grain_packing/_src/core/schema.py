"""The validated options of a packer: each feature's role, length, spec and padding."""

import contextlib
import dataclasses
import enum
import itertools
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple, Self, TypedDict, get_args

import numpy as np

from grain_packing._src.core import arguments, feature_spec, nesting
from grain_packing._src.core.arguments import check_integer, check_mapping, check_subset
from grain_packing._src.core.concurrency import locked_cached_property
from grain_packing._src.core.feature_spec import Array, FeatureSpec

# The suffixes of the features that packing generates.
SEGMENT_IDS = "_segment_ids"
POSITIONS = "_positions"
EXAMPLE_IDS = "_example_ids"
EXAMPLE_OFFSETS = "_example_offsets"

MAX_LENGTH = 2**26
# Descriptions of valid names, for `check_subset`.
_STRUCT_KEYS = "the keys of length_struct"
_PACKED_KEYS = "the non-meta features of length_struct"

Overlong = Literal["error", "split", "truncate", "drop"]


class Role(enum.Enum):
    """How a feature is packed. In errors, a value completes "Feature 'x' ..."."""

    PACKED = "is split into rows, and gets segment IDs and positions"
    META = "is never split, and is repeated for each piece"
    ALIGNED = "is split at the same points as a packed feature"
    BROADCAST = "has one value, repeated on each token of a packed feature"
    EXAMPLE_ID = "has one integer, repeated on each token of every packed feature"
    LISTED = "has arbitrary values, which each row holds in a list"


class Feature(NamedTuple):
    """One feature of an element.

    Attributes:
        name: Its key, or for a nested meta feature its keys joined by "/".
        path: The keys from the element to its value.
        role: How it is packed.
        feature_index: Its index in `length_struct`, or that of its packed feature.
        padding: Its entry in `padding_struct`, or None for the default.
        bos: The token that replaces the first token of each piece, or None.
        fixed_dtype: Its entry in `dtype_struct`, or None.
    """

    name: str
    path: nesting.Path
    role: Role
    feature_index: int
    padding: Any = None
    bos: int | None = None
    fixed_dtype: np.dtype[Any] | None = None

    @property
    def may_be_text(self) -> bool:
        """Whether conversion accepts text. A text example ID gets its own error."""
        return self.role in (Role.META, Role.EXAMPLE_ID)

    @property
    def is_padded_as_labels(self) -> bool:
        """Whether it pads with `IGNORED_LABEL`, since a model would train on zeros."""
        is_labels = self.name == feature_spec.LABELS and self.role is Role.ALIGNED
        return is_labels and self.padding is None


@dataclasses.dataclass(frozen=True, eq=False)
class Schema:
    """Validated options, and the feature specs inferred so far.

    Attributes:
        features: Every feature of an element, those of `length_struct` first.
        lengths: The row length for each `feature_index`.
        alignments: For each `feature_index`, the multiple at which segments start.
        nested: The nested entries of `length_struct`.
        max_segments: The maximum number of segments in a row, or None.
        continue_positions: Whether positions continue across a split.
        overlong: The policy for an element that is longer than a row.
        allows_extra_keys: Whether keys that no option names are omitted, not rejected.
        specs: The spec of each feature for which one has been inferred.
        fallback_specs: The specs to use for features that have only empty values.
        logged_warnings: The warnings not to repeat. Copies of a schema share the set.
    """

    features: Mapping[str, Feature]
    lengths: tuple[int, ...]
    alignments: tuple[int, ...]
    nested: Mapping[str, Any]
    max_segments: int | None
    continue_positions: bool
    overlong: Overlong
    allows_extra_keys: bool
    specs: Mapping[str, FeatureSpec] = dataclasses.field(default_factory=dict)
    fallback_specs: Mapping[str, FeatureSpec] = dataclasses.field(default_factory=dict)
    logged_warnings: set[str] = dataclasses.field(default_factory=set)

    def __str__(self) -> str:
        return f"length_struct={dict(zip(self.names, self.lengths))}"

    @locked_cached_property
    def names(self) -> tuple[str, ...]:
        """The features of `length_struct`."""
        return tuple(self.features)[: len(self.lengths)]

    @locked_cached_property
    def keys(self) -> dict[str, None]:
        """The keys of an element, as an ordered set."""
        return {feature.path[0]: None for feature in self.features.values()}

    @locked_cached_property
    def packed_indices(self) -> tuple[int, ...]:
        return tuple(packed.feature_index for packed in self.get_features(Role.PACKED))

    @locked_cached_property
    def meta_indices(self) -> tuple[int, ...]:
        return tuple(meta.feature_index for meta in self.get_features(Role.META))

    @locked_cached_property
    def packed_names(self) -> list[str]:
        return [self.names[index] for index in self.packed_indices]

    @locked_cached_property
    def example_id(self) -> str | None:
        features = self.get_features(Role.EXAMPLE_ID)
        return features[0].name if features else None

    @locked_cached_property
    def array_keys(self) -> frozenset[str]:
        """The keys whose values are arrays, not nested or listed."""
        listed_names = {feature.name for feature in self.get_features(Role.LISTED)}
        return frozenset(self.keys.keys() - self.nested.keys() - listed_names)

    @locked_cached_property
    def padding_masks(self) -> frozenset[str]:
        """The possible keys of a tokenizer's attention mask that no option names."""
        prefixes = [""]
        for name in self.packed_names:
            prefixes += itertools.accumulate(f"{word}_" for word in name.split("_"))
        mask_keys = frozenset(f"{prefix}attention_mask" for prefix in prefixes)
        return mask_keys - self.keys.keys()

    @property
    def keys_to_read(self) -> frozenset[str]:
        return self.array_keys | self.padding_masks

    @property
    def is_flat(self) -> bool:
        return len(self.array_keys) == len(self.keys)

    @property
    def has_all_specs(self) -> bool:
        return len(self.specs) == len(self.features)

    def get_features(self, *roles: Role) -> list[Feature]:
        return [feature for feature in self.features.values() if feature.role in roles]

    def add_specs(self, inferred_specs: Mapping[str, FeatureSpec]) -> Self:
        """Returns a copy whose missing specs are taken from `inferred_specs`."""
        specs = dict(self.specs)
        for name, feature in self.features.items():
            if name in specs or name not in inferred_specs:
                continue
            dtype, shape = inferred_specs[name]
            if feature.fixed_dtype is not None:
                dtype = feature.fixed_dtype
            elif feature.is_padded_as_labels:
                dtype = feature_spec.to_signed_dtype(dtype)
            specs[name] = FeatureSpec(dtype, shape)
        return dataclasses.replace(self, specs=specs)

    @locked_cached_property
    def spec_texts(self) -> dict[str, str]:
        return {name: str(self.specs[name]) for name in self.features}

    @locked_cached_property
    def paddings(self) -> dict[str, Array]:
        """The `[1, *shape]` padding of each feature. Requires `has_all_specs`."""
        paddings = {}
        for name, feature in self.features.items():
            spec = self.specs[name]
            argument = f"padding_struct[{name!r}]"
            if feature.is_padded_as_labels and spec.dtype != bool:
                label = feature_spec.IGNORED_LABEL
                paddings[name] = spec.make_constant(f"The default of {argument}", label)
            elif feature.padding is None:
                zeros = np.zeros((1, *spec.shape), spec.dtype)
                paddings[name] = zeros.astype(spec.storage_dtype)
            else:
                paddings[name] = spec.make_constant(argument, feature.padding)
        return paddings

    @locked_cached_property
    def bos_tokens(self) -> dict[str, Array]:
        tokens = {}
        for name, feature in self.features.items():
            if feature.bos is not None:
                argument = f"bos_token_id of {name!r}"
                tokens[name] = self.specs[name].make_constant(argument, feature.bos)
        return tokens

    @locked_cached_property
    def row_bytes(self) -> int:
        # Each packed feature has int32 segment IDs and positions.
        generated_bytes = sum(8 * self.lengths[index] for index in self.packed_indices)
        return generated_bytes + sum(
            self.lengths[feature.feature_index] * self.paddings[name].nbytes
            for name, feature in self.features.items()
        )


class SharedOptions(TypedDict, total=False):
    """The keyword options that every packer takes. All are off by default.

    Attributes:
        aligned_features: Maps a per-token feature, such as a loss mask, to the
            feature that it is aligned with. It is not listed in `length_struct`, is
            split at the same points, and gets no segment IDs or positions.
        broadcast_features: Maps a feature with one value per example, such as an
            advantage, to the feature over whose tokens it is repeated.
        example_id: A feature that holds a non-negative integer. Each packed feature
            `f` then gets `f_example_ids` and `f_example_offsets`, for `unpack`.
        dtype_struct: The dtype per feature, instead of that of its first value.
            Integers that do not fit are an error, and floats are rounded.
        padding_struct: The padding value per feature, where it is not 0.
        max_sequences_per_bin: The maximum number of segments in a row.
        continue_positions: Whether positions continue in the remainder of a split
            element instead of restarting at 0.
    """

    aligned_features: Mapping[str, str] | None
    broadcast_features: Mapping[str, str] | None
    example_id: str | None
    dtype_struct: Mapping[str, Any] | None
    padding_struct: Mapping[str, Any] | None
    max_sequences_per_bin: int | None
    continue_positions: bool


def make_schema(
    length_struct: Mapping[str, Any],
    meta_features: Collection[str],
    options: SharedOptions,
    *,
    bos: Mapping[str, int] | None = None,
    pack_alignment_struct: Mapping[str, Any] | None = None,
    overlong: Overlong = "split",
    is_first_fit_compatible: bool = False,
) -> Schema:
    """Validates the arguments of a packer, and returns a schema with no specs.

    With `is_first_fit_compatible`, as in Grain's first-fit packer, a meta feature
    needs no length, and features that no option names are omitted.
    """
    if unknown_keys := options.keys() - SharedOptions.__optional_keys__:
        raise TypeError(f"Unexpected keyword arguments: {sorted(unknown_keys)}.")
    arguments.check_choice("overlong", overlong, get_args(Overlong))
    struct = check_mapping("length_struct", length_struct)
    meta_names = arguments.check_names("meta_features", meta_features)
    if not is_first_fit_compatible:
        check_subset("meta_features", meta_names, _STRUCT_KEYS, struct)

    features, lengths = _parse_length_struct(struct, meta_names)
    packed = {f.name: f.feature_index for f in features if f.role is Role.PACKED}
    if not packed:
        raise ValueError(
            f"length_struct is {struct} and meta_features is {list(meta_names)}, which "
            "leaves nothing to pack. Add a non-meta feature to length_struct."
        )
    check_subset("bos_features", bos or {}, _PACKED_KEYS, packed)
    alignments = _parse_alignments(pack_alignment_struct, features, struct)
    listed_names = [name for name in meta_names if name not in struct]
    features += _make_auxiliary_features(options, packed, listed_names)
    _check_unique_names(features, packed)

    limit = options.get("max_sequences_per_bin")
    if limit is not None:
        limit = check_integer("max_sequences_per_bin", limit, maximum=2**31 - 1)
    is_continued = options.get("continue_positions", False)
    return Schema(
        features=_apply_feature_options(features, options, bos or {}),
        lengths=lengths,
        alignments=alignments,
        nested={key: struct[key] for key in struct if _is_nested(struct[key])},
        max_segments=limit,
        continue_positions=arguments.check_flag("continue_positions", is_continued),
        overlong=overlong,
        allows_extra_keys=is_first_fit_compatible,
    )


def _is_nested(length: Any) -> bool:
    return isinstance(length, Mapping | list | tuple)


def _parse_length_struct(
    struct: dict[str, Any], meta_names: Collection[str]
) -> tuple[list[Feature], tuple[int, ...]]:
    """Returns the feature and the row length for each leaf of `struct`."""
    for key, length in struct.items():
        if _is_nested(length) and key not in meta_names:
            raise ValueError(
                f"length_struct[{key!r}] is nested, but only meta features may be. "
                "Flatten it, or list it in meta_features."
            )
    features = []
    lengths = []
    for feature_index, (path, length) in enumerate(nesting.iterate_leaves(struct)):
        name = nesting.format_path(path)
        role = Role.META if path[0] in meta_names else Role.PACKED
        features.append(Feature(name, path, role, feature_index))
        lengths.append(check_integer(f"length_struct[{name!r}]", length, 1, MAX_LENGTH))
    return features, tuple(lengths)


def _parse_alignments(
    settings: Mapping[str, Any] | None, features: list[Feature], keys: Collection[str]
) -> tuple[int, ...]:
    settings = check_mapping("pack_alignment_struct", settings)
    check_subset("pack_alignment_struct", settings, _STRUCT_KEYS, keys)
    alignments = []
    for feature in features:
        setting = nesting.get_setting(settings, feature.path)
        alignment = 1 if setting is None else setting
        argument = f"pack_alignment_struct[{feature.name!r}]"
        alignments.append(check_integer(argument, alignment, maximum=MAX_LENGTH))
    return tuple(alignments)


def _make_auxiliary_features(
    options: SharedOptions, packed_indices: dict[str, int], listed_names: list[str]
) -> list[Feature]:
    """Returns the features that are not in `length_struct`."""
    features = []
    roles = {"aligned_features": Role.ALIGNED, "broadcast_features": Role.BROADCAST}
    for argument, role in roles.items():
        primary_names = check_mapping(argument, options.get(argument))
        check_subset(argument, primary_names.values(), _PACKED_KEYS, packed_indices)
        for name, primary_name in primary_names.items():
            features.append(Feature(name, (name,), role, packed_indices[primary_name]))
    first_index = min(packed_indices.values())
    if options.get("example_id") is not None:
        name = arguments.check_name("example_id", options["example_id"])
        features.append(Feature(name, (name,), Role.EXAMPLE_ID, first_index))
    for name in dict.fromkeys(listed_names):
        features.append(Feature(name, (name,), Role.LISTED, first_index))
    return features


def _apply_feature_options(
    features: list[Feature], options: SharedOptions, bos: Mapping[str, int]
) -> dict[str, Feature]:
    """Returns `features` by name, with their padding, BOS token and dtype set."""
    keys = {f.path[0]: None for f in features if f.role is not Role.LISTED}
    paddings = check_mapping("padding_struct", options.get("padding_struct"))
    check_subset("padding_struct", paddings, "the features", keys)
    dtypes = check_mapping("dtype_struct", options.get("dtype_struct"))
    check_subset("dtype_struct", dtypes, "the features", keys)
    features_by_name = {}
    for feature in features:
        padding = nesting.get_setting(paddings, feature.path)
        dtype = _parse_dtype(feature.name, nesting.get_setting(dtypes, feature.path))
        if feature.role is Role.EXAMPLE_ID:
            dtype = np.dtype(np.int64) if dtype is None else dtype
            if padding is not None or dtype.kind != "i":
                raise ValueError(
                    f"example_id {feature.name!r} is padded with -1, but has "
                    f"padding={padding!r} and dtype={dtype}. Set no padding_struct "
                    "entry, and a signed integer dtype or none in dtype_struct."
                )
            padding = -1
        features_by_name[feature.name] = feature._replace(
            padding=padding, bos=bos.get(feature.name), fixed_dtype=dtype
        )
    return features_by_name


def _parse_dtype(name: str, value: Any) -> np.dtype[Any] | None:
    if value is None:
        return None
    with contextlib.suppress(TypeError, ValueError):
        if feature_spec.is_real(dtype := np.dtype(value)):
            return dtype
    raise ValueError(
        f"dtype_struct[{name!r}] is {value!r}. Pass a boolean, integer or float dtype, "
        "such as np.int32."
    )


def _check_unique_names(features: list[Feature], packed_names: Collection[str]) -> None:
    suffixes = [SEGMENT_IDS, POSITIONS]
    if any(feature.role is Role.EXAMPLE_ID for feature in features):
        suffixes += [EXAMPLE_IDS, EXAMPLE_OFFSETS]
    generated_names = [name + suffix for name in packed_names for suffix in suffixes]
    seen_names = set()
    for feature in features:
        if feature.name in generated_names:
            raise ValueError(
                f"Feature {feature.name!r} collides with a feature that packing "
                f"generates, one of {generated_names}. Rename it."
            )
        if feature.name in seen_names:
            raise ValueError(
                f"Feature {feature.name!r} {feature.role.value}, so it has no length "
                "or other role. Remove it from length_struct and from other options."
            )
        seen_names.add(feature.name)
