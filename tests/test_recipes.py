"""Checks that each recipe in the docs gives the same results packed and unpacked."""

import functools

import grain
import jax
import model
import numpy as np
import pytest

import grain_packing as gp
from tests.test_docs import run_page

assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    return run_page("fine-tuning.md", tmp_path_factory.mktemp("fine-tuning"))


@pytest.fixture(scope="module")
def losses_page(tmp_path_factory):
    return run_page("attention-and-losses.md", tmp_path_factory.mktemp("losses"))


def make_unpacked_batch(**features):
    """Returns a batch that holds a single unpacked example."""
    batch = {}
    for name, values in features.items():
        batch[name] = np.array([values])
        batch[f"{name}_positions"] = np.arange(len(values))[None]
        batch[f"{name}_segment_ids"] = np.ones((1, len(values)), int)
    return batch


def compute_log_probs(page, tokens):
    """Returns the log-probability of each token except the first, unpacked."""
    batch = make_unpacked_batch(inputs=tokens[:-1], targets=tokens[1:])
    return np.asarray(page.compute_log_probs(batch))[0]


def test_chat_loss_matches_unpacked(page):
    answer_log_probs, answers = [], []
    for chat in page.chats:
        is_answer = np.bool_(chat["assistant_masks"][1:])
        answer_log_probs += list(compute_log_probs(page, chat["input_ids"])[is_answer])
        answers.append(
            page.tokenizer.decode(np.array(chat["input_ids"][1:])[is_answer])
        )
    assert answers == [f" {text}<|endoftext|>" for text in ("Hi", "Four.", "Bye now")]
    assert_close(page.chat_loss, -np.mean(answer_log_probs))


def test_preference_margins_match_unpacked(page):
    expected = [
        compute_log_probs(page, pair["chosen"]).sum()
        - compute_log_probs(page, pair["rejected"]).sum()
        for pair in page.pairs
    ]
    assert_close(np.sort(page.margins), np.sort(expected))


def test_rollout_objective_matches_unpacked(page):
    objective = 0
    for i, (tokens, is_real) in enumerate(zip(page.tokens, page.is_real)):
        expected = compute_log_probs(page, tokens[is_real])
        assert_close(page.old_log_probs[i][page.rollouts["mask"][i]], expected)
        completion = expected[page.is_completion[i][is_real][1:]]
        objective += page.rollouts["advantage"][i] * completion.sum()
    assert_close(page.objective, objective)


def test_pooled_outputs_match_unpacked(page):
    for i, text in enumerate(page.texts):
        batch = make_unpacked_batch(inputs=text)
        assert_close(page.rewards[i], page.compute_hidden_states(batch)[0, -1].sum())
        assert_close(
            page.embeddings[i],
            page.compute_hidden_states(batch, causal=False)[0].mean(axis=0),
        )


def test_batch_scores_match_unpacked(page):
    expected = [compute_log_probs(page, [*text, page.EOS]).sum() for text in page.texts]
    assert_close(page.scores, expected)
    assert gp.read_path(page.to_score).is_columnar


def test_encoder_decoder_log_prob_matches_unpacked(page):
    batches = [
        make_unpacked_batch(
            source=example["source"],
            inputs=example["target"],
            targets=[*example["target"][1:], page.EOS],
        )
        for example in page.translations
    ]
    assert_close(
        page.translation_total, sum(map(page.compute_translation_log_prob, batches))
    )


def test_image_caption_log_prob_matches_unpacked(page):
    total = 0
    for example in page.image_examples:
        inputs, targets = (
            np.array(example["tokens"][:-1]),
            np.array(example["tokens"][1:]),
        )
        is_image = inputs == page.IMAGE
        embedded = page.EMBEDDING[inputs].at[is_image].set(example["patches"])
        options = {"embedded": embedded[None], "bidirectional": is_image[None]}
        vectors = page.compute_hidden_states(
            make_unpacked_batch(inputs=inputs), **options
        )
        total += page.gather_log_probs(vectors, targets[None])[
            0, targets != page.IMAGE
        ].sum()
    assert_close(page.caption_total, total)


def test_validation_and_training_splits_are_disjoint(tmp_path):
    page = run_page("long-runs.md", tmp_path)
    for validation_split, training_split, key in (
        (page.validation_documents, page.training_documents[:3600], "tokens"),
        (page.validation_rows, page.training_rows, "targets"),
    ):
        validation_tokens, training_tokens = (
            {token for element in split for token in element[key]} - {0}
            for split in (validation_split, training_split)
        )
        assert validation_tokens.isdisjoint(training_tokens)
        assert len(validation_tokens | training_tokens) >= 4999


def test_sliding_window_perplexity_matches_unpacked(tmp_path):
    page = run_page("long-documents.md", tmp_path)
    for text, perplexity in zip(page.long_texts, page.perplexities, strict=True):
        tokens, log_probs = [*text, page.EOS], []
        for start in range(0, max(len(text) - 2, 1), 4):
            window = compute_log_probs(page, tokens[start : start + 7])
            log_probs += list(window[len(log_probs) - start :])
        assert len(log_probs) == len(text)
        assert_close(np.log(perplexity), -np.mean(log_probs))


def test_each_host_preserves_mixture_proportions(tmp_path):
    sharding = run_page("multi-host.md", tmp_path)
    corpora = [
        grain.MapDataset.source([{"x": [first_token + n] * length} for n in range(40)])
        for first_token, length in ((0, 10), (100, 100))
    ]
    seen_tokens = []
    for host in range(2):
        host_elements = sharding.make_sharded_mixture(corpora, [1, 1], host, 2)[:40]
        rows = gp.ConcatThenSplitIterDataset(host_elements, length_struct={"x": 110})
        tokens = np.concatenate([row["x"] for row in rows])
        assert np.mean(tokens < 100) == pytest.approx(1 / 11)
        seen_tokens += set(tokens.tolist())
    assert sorted(seen_tokens) == [*range(40), *range(100, 140)]


def test_accumulated_gradients_match_global_batch(losses_page):
    rng = np.random.default_rng(0)
    # The microbatches have 14, 1 and 0 trained tokens.
    trained_counts = np.array([8, 6, 1, 0, 0, 0])
    batch = {
        "inputs": rng.integers(0, 99, (6, 8)),
        "targets": rng.integers(0, 99, (6, 8)),
        "inputs_segment_ids": np.ones((6, 8), int),
        "inputs_positions": np.tile(np.arange(8), (6, 1)),
        "loss_mask": np.arange(8) < trained_counts[:, None],
    }
    batch["inputs_segment_ids"][2:4, 4:] = 2
    microbatches = {key: values.reshape(3, 2, 8) for key, values in batch.items()}
    balanced_microbatches = gp.jax.balance_batch(
        batch, batch["inputs_segment_ids"], shard_count=2, microbatch_count=3
    )
    params = model.init_params()
    accumulate = jax.jit(losses_page.accumulate_gradients, static_argnums=0)
    expected = jax.jit(jax.value_and_grad(model.compute_loss))(params, batch)
    for inputs in microbatches, balanced_microbatches:
        actual = accumulate(model.compute_token_losses, params, inputs)
        jax.tree.map(assert_close, actual, expected)


@pytest.mark.parametrize("has_loss_mask", [False, True])
@pytest.mark.parametrize("depth", [0, 1, 3, 20])
def test_mtp_targets_match_unpacked_documents(losses_page, depth, has_loss_mask):
    rng = np.random.default_rng(0)
    # Tokens are unique, so an (input, target) pair identifies its position.
    lengths = [17, *rng.integers(2, 12, 30)]
    documents = [
        {"tokens": 100 * index + np.arange(n), "loss_mask": rng.integers(0, 2, n)}
        for index, n in enumerate(lengths)
    ]
    expected = [
        (document["tokens"][index - depth - 1], document["tokens"][index])
        for document in documents
        for index in range(depth + 1, len(document["tokens"]))
        if document["loss_mask"][index] or not has_loss_mask
    ]
    shift = gp.NextTokenTargets("tokens", loss_mask="loss_mask")
    rows = gp.BinPackIterDataset(
        grain.MapDataset.source(documents).map(shift).to_iter_dataset(),
        length_struct={"inputs": 16},
        aligned_features={"targets": "inputs", "loss_mask": "inputs"},
    )
    (batch,) = rows.batch(len(documents))
    if not has_loss_mask:
        del batch["loss_mask"]
    make_targets = jax.jit(losses_page.make_mtp_targets, static_argnums=1)
    targets, mask = jax.device_get(make_targets(batch, depth))
    assert sorted(zip(batch["inputs"][mask], targets[mask])) == expected
