"""The fast path matches Grain, and falls back if Grain's private names change."""

import contextlib
import importlib
import re
from unittest import mock

import grain
import numpy as np
import pytest
from grain import experimental
from hypothesis import given, settings
from hypothesis import strategies as st

import grain_packing as gp
from grain_packing._src.grain_adapter import compat, nodes, parser
from grain_packing._src.grain_adapter.index_maps import ShuffleMap
from grain_packing._src.grain_adapter.threaded_iterator import ThreadedIterator
from tests.helpers import (
    concat_split,
    make_iter_dataset,
    make_map_dataset,
    make_random_documents,
    read_rows_and_states,
    restore_iterator,
    to_comparable,
)

DOCUMENTS = make_random_documents(1500, 6)


def import_grain_module(name):
    return importlib.import_module(f"grain._src.{name}")


class DuplicateElement(experimental.FlatMapTransform):
    max_fan_out = 2

    def flat_map(self, element):
        return [element, element]


MAP_OPERATIONS = [
    lambda ds: ds.shuffle(3),
    lambda ds: ds.seed(1).shuffle(),
    lambda ds: ds.repeat(2),
    lambda ds: ds.repeat(2, reseed_each_epoch=False),
    lambda ds: ds[1::2],
    lambda ds: ds[::-3],
    lambda ds: ds.map(lambda x: x + 1),
    lambda ds: ds.filter(lambda x: x % 3),
    lambda ds: ds.map_with_index(max),
    lambda ds: ds.random_map(lambda x, rng: x + rng.integers(9), seed=0),
    lambda ds: ds.apply(DuplicateElement()),
    lambda ds: make_map_dataset(ds),
    lambda ds: grain.MapDataset.mix([ds, ds[::-1], ds.shuffle(0)], [0.2, 0.5, 0.3]),
    lambda ds: grain.MapDataset.concatenate([ds, ds[:0], ds.shuffle(0)]),
]


@settings(max_examples=80)
@given(st.lists(st.sampled_from(MAP_OPERATIONS), max_size=4), st.integers(0, 10**6))
def test_parsed_pipeline_elements_match_grain(operations, start_index):
    dataset = make_map_dataset(range(3000))
    for operation in operations:
        dataset = operation(dataset)
    indices = np.append(
        np.arange(start_index, start_index + 20), len(dataset) + np.arange(-5, 5)
    )
    read_element = parser.parse_pipeline(dataset).read_elements(indices)
    assert list(map(read_element, range(30))) == [dataset[i] for i in indices.tolist()]


@pytest.mark.parametrize(
    "length", [1, 2, 77, 2**15, 2**15 + 1, 2**16, 2**16 + 1, 2**16 + 2, 10**6, 2**35]
)
@pytest.mark.parametrize("seed", [0, 2**32 - 1])
def test_shuffle_matches_grain(length, seed):
    indices = np.arange(max(0, length - 40), length + min(40, 2 * length))
    dataset = grain.MapDataset.range(length).shuffle(seed)
    expected = [dataset[i] + i // length * length for i in indices.tolist()]
    assert ShuffleMap(length, seed)(indices).tolist() == expected


def build_iter_pipeline():
    dataset = (
        make_iter_dataset(list(range(40)))
        .seed(1)
        .map(abs)
        .map_with_index(max)
        .filter(bool)
    )
    dataset = dataset.random_map(lambda x, rng: x + rng.integers(9)).apply(
        DuplicateElement()
    )
    dataset = experimental.WindowShuffleIterDataset(dataset, window_size=40, seed=0)
    dataset = experimental.RepeatIterDataset(grain.IterDataset.mix([dataset] * 2), 2)
    dataset = experimental.ThreadPrefetchIterDataset(dataset, prefetch_buffer_size=2)
    options = experimental.DatasetOptions()
    dataset = experimental.WithOptionsIterDataset(dataset, options)
    return experimental.LimitIterDataset(dataset, 200)


def test_rewrite_replaces_prefetch_and_preserves_grain_states():
    def collect_iterators(node):
        return [
            node,
            *(
                iterator
                for parent in node._parents
                for iterator in collect_iterators(parent)
            ),
        ]

    original = build_iter_pipeline()
    original_nodes = list(parser.parse_pipeline(original).walk())
    assert {node.operation for node in original_nodes} >= nodes.COPYABLE_OPERATIONS
    class_names = {type(node.dataset).__name__ for node in original_nodes}
    assert class_names >= {
        name
        for name, (_, operation) in parser._GRAIN_CLASSES.items()
        if name.endswith("IterDataset") and operation in nodes.COPYABLE_OPERATIONS
    }
    rewritten_iterator, grain_iterator = (
        iter(original_nodes[0].make_fast_dataset()),
        iter(build_iter_pipeline()),
    )
    assert (
        sum(
            isinstance(node, ThreadedIterator)
            for node in collect_iterators(rewritten_iterator)
        )
        == 2
    )
    for element in grain_iterator:
        assert next(rewritten_iterator) == element
        assert rewritten_iterator.get_state() == grain_iterator.get_state()
    datasets = [node.dataset for node in parser.parse_pipeline(original).walk()]
    assert datasets == [node.dataset for node in original_nodes]


def test_unsupported_datasets_are_not_rewritten():
    class MapIterDataset(grain.IterDataset):
        def __iter__(self):
            return iter(self._parent)

    for dataset in (
        MapIterDataset(make_iter_dataset([1])),
        make_map_dataset([1]).to_iter_dataset(allow_nones=True),
    ):
        assert parser.parse_pipeline(dataset).make_fast_dataset() is dataset


def test_telemetry_records_every_read():
    # The one-time probe reads elements too, so it must run before the mock counts.
    assert parser.is_fast_path_usable()
    source_dataset_type = type(make_map_dataset([]))
    with (
        mock.patch.object(
            import_grain_module("core.prometheus_monitoring"), "_initialized", True
        ),
        mock.patch.object(
            source_dataset_type,
            "__getitem__",
            autospec=True,
            side_effect=source_dataset_type.__getitem__,
        ) as getitem_mock,
    ):
        list(concat_split(DOCUMENTS[:99], 8))
    assert getitem_mock.call_count == 99


@contextlib.contextmanager
def rename_in_module(module_name, *names):
    """Re-executes the Grain module `module_name` with each of `names` renamed."""
    module = import_grain_module(module_name)
    with open(module.__file__) as file:
        source_code = file.read()
    for name in names:
        assert name in source_code
        source_code = re.sub(rf"{name}\b", name + "_2", source_code)
    with mock.patch.dict(vars(module), {"__name__": module.__name__}):
        for name in names:
            vars(module).pop(name, None)
        exec(compile(source_code, module.__file__, "exec"), vars(module))
        yield


@contextlib.contextmanager
def hide_from_adapter(module_name, attribute_name):
    """Hides `attribute_name` of `module_name` from grain_packing, but not from Grain.

    If `attribute_name` is None, the whole module is hidden.
    """

    def import_module(requested_module):
        if requested_module != module_name:
            return import_grain_module(requested_module)
        if attribute_name is None:
            raise ModuleNotFoundError(requested_module)
        return mock.Mock(
            spec=set(vars(import_grain_module(module_name))) - {attribute_name}
        )

    with (
        mock.patch.object(compat, "import_private_module", import_module),
        mock.patch(
            "grain_packing._src.grain_adapter.threaded_iterator.import_private_module",
            import_module,
        ),
    ):
        yield


TRANSFORMATIONS_PREFIX = "python.dataset.transformations."
GRAIN_INTERNAL_CHANGES = [
    (hide_from_adapter, "python.dataset.stats", None),
    (hide_from_adapter, "python.dataset.stats", "_DefaultStats"),
    (hide_from_adapter, "core.prometheus_monitoring", None),
    (hide_from_adapter, "core.prometheus_monitoring", "_initialized"),
    (hide_from_adapter, TRANSFORMATIONS_PREFIX + "filter", None),
    (hide_from_adapter, TRANSFORMATIONS_PREFIX + "filter", "FilterThresholdChecker"),
    (rename_in_module, TRANSFORMATIONS_PREFIX + "source", "self._source"),
    (rename_in_module, TRANSFORMATIONS_PREFIX + "shuffle", "self._seed"),
    (rename_in_module, TRANSFORMATIONS_PREFIX + "slice", "_sliced_index"),
    (rename_in_module, TRANSFORMATIONS_PREFIX + "repeat", "self._reseed_each_epoch"),
    (rename_in_module, TRANSFORMATIONS_PREFIX + "map", "self._map_fn"),
    (rename_in_module, TRANSFORMATIONS_PREFIX + "map", "self._transform"),
    (rename_in_module, TRANSFORMATIONS_PREFIX + "mix", "self._selection_map"),
    (rename_in_module, TRANSFORMATIONS_PREFIX + "mix", "self._proportions"),
    (
        rename_in_module,
        TRANSFORMATIONS_PREFIX + "mix",
        "self._cumulative_dataset_sizes",
    ),
    (rename_in_module, TRANSFORMATIONS_PREFIX + "mix", "self._parents_structure"),
    (rename_in_module, TRANSFORMATIONS_PREFIX + "prefetch", "self._read_options"),
    (rename_in_module, TRANSFORMATIONS_PREFIX + "prefetch", "self._allow_nones"),
    # The names exist, but the shuffle differs from Grain's.
    (
        mock.patch,
        "grain_packing._src.grain_adapter.index_shuffle._generate_round_keys",
        lambda _: [0] * 4,
    ),
]


def collect_rows_and_states():
    halves = [
        make_map_dataset(DOCUMENTS[:700]).shuffle(0),
        make_map_dataset(DOCUMENTS[700:]).repeat(2)[::2],
    ]
    mixed_map_dataset = grain.MapDataset.mix(
        [grain.MapDataset.concatenate(halves), halves[1]]
    )
    late_filter = (
        make_map_dataset(DOCUMENTS)
        .map(dict)
        .filter(lambda element: element["x"][0] != DOCUMENTS[-9]["x"][0])
    )
    mixed_iter_dataset = grain.IterDataset.mix(
        [half.to_iter_dataset() for half in halves]
    )
    results = []
    for parent in (
        mixed_map_dataset[:300],
        late_filter,
        experimental.LimitIterDataset(mixed_iter_dataset, 99),
    ):
        rows, states = read_rows_and_states(concat_split(parent, 128))
        results += [
            rows,
            to_comparable(restore_iterator(concat_split(parent, 128), states[2])),
        ]
        # Some changes hide the seeds and slices, so omit the keys that record them.
        results += [state | {"order": None, "mixture": None} for state in states]
    lengths = gp.measure_lengths(mixed_map_dataset[:99], "x")
    rows = gp.BinPackMapDataset(
        mixed_map_dataset[:99], lengths=lengths, length_struct={"x": 128}
    )
    return [*results, to_comparable(rows.batch(2))]


@pytest.mark.parametrize("change", GRAIN_INTERNAL_CHANGES)
def test_changed_grain_internals_warn_once_and_preserve_results(change, caplog):
    expected = collect_rows_and_states()
    assert parser.is_fast_path_usable()
    with mock.patch.object(parser, "_PROBE", parser._Probe()), change[0](*change[1:]):
        assert collect_rows_and_states() == expected
    assert caplog.text.count("through Grain's public API") == 1
