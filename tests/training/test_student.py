"""A new student: its tokenizer, its initial values, and the wrapper that trains it."""

import string

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

import grt
from grt.embedding_grt import PhaseEmbedding
from grt.extensions_grt import BigramPhaseOffsets
from grt.formulas import compute_pair_keys, from_polar
from grt.training.row_optimizer import RowRMSprop
from grt.training.student import create_student, create_student_config
from grt.training.student_embedding import TrainableEmbedding
from grt.training.student_init import get_content_pair_mask, init_weighted_mean
from grt.training.student_model import StudentModel
from grt.training.student_pairs import TrainableBigramOffsets, insert_keys, rank_bigrams
from grt.training.student_vocabulary import create_student_tokenizer, tokenize_texts
from grt.training.token_store import TokenStore

TEXTS = ["the hot dog is playing with kubernetes", "a dog plays, and the Kubernetes café is hot"] * 8


@pytest.fixture(scope="module")
def tokenizer():
    letters = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    pieces = ["[PAD]", "[UNK]", "[unused0]", ",", *letters, "do", "dog", "##gs", "pl", "pla", "play", "the"]
    teacher = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="[UNK]"))
    teacher.normalizer, teacher.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    return create_student_tokenizer(teacher, TEXTS, 64)


@pytest.fixture
def student(tokenizer, tmp_path):
    torch.manual_seed(0)
    store = TokenStore(tmp_path)
    store.append(tokenize_texts(tokenizer, TEXTS))
    return create_student(
        create_student_config({"num_hidden_layers": 2}), tokenizer, torch.randn(len(tokenizer), 384), store
    )


def make_batch(tokenizer, texts):
    features = tokenizer(texts, padding=True, return_tensors="pt")
    return features["input_ids"], features["attention_mask"].bool()


def test_adds_frequent_words_and_splits_others_like_the_teacher(tokenizer):
    assert tokenizer.tokenize("KUBERNETES cafe dogs playa") == ["kubernetes", "cafe", "dog", "##s", "play", "##a"]
    assert "[unused0]" not in tokenizer.get_vocab()


@given(st.lists(st.characters(categories=["Lo", "So"]), min_size=2, max_size=2, unique=True))
def test_different_letters_get_different_ids(tokenizer, letters):
    normalized = [tokenizer.backend_tokenizer.normalizer.normalize_str(letter) for letter in letters]
    first, second = tokenize_texts(tokenizer, letters)
    assert (first == second) == (normalized[0] == normalized[1])


@torch.no_grad()
def test_unknown_texts_match_themselves_and_not_each_other(student, tokenizer):
    vectors = student(*make_batch(tokenizer, ["😀", "😢", "สวัสดีครับ", "ขอบคุณมาก"])).pooler_output
    cosines = vectors @ vectors.T
    assert cosines.diagonal().tolist() == pytest.approx([1] * 4) and cosines.fill_diagonal_(0).max() < 0.4


def test_inflections_have_same_stem(student, tokenizer):
    play, plays, playing, dog = student.head.words.stems[
        tokenizer.convert_tokens_to_ids(["play", "plays", "playing", "dog"])
    ]
    assert play == plays == playing != dog


@torch.no_grad()
def test_quantized_student_matches_its_training_forward_pass(student, tokenizer):
    wrapper = StudentModel(student, is_new=True)
    inputs = make_batch(tokenizer, [*TEXTS[:2], "dog"])
    without_offsets = wrapper(*inputs)
    student.pair_turns.angles.normal_(std=0.3)[:, 15::16] = 0
    vectors = wrapper(*inputs)
    without_blocks = wrapper(*inputs, use_blocks=False)
    wrapper.quantize()
    assert torch.cosine_similarity(vectors, without_offsets)[0] < 0.995
    assert torch.cosine_similarity(vectors, student(*inputs).pooler_output).min() > 0.999
    assert torch.cosine_similarity(vectors, without_blocks).min() > 0.97
    assert isinstance(StudentModel(student, is_new=False).model.pair_turns, BigramPhaseOffsets)


@given(st.integers(0, 2**31), st.floats(0.01, 100))
def test_token_vectors_survive_quantization_at_any_scale(seed, scale):
    torch.manual_seed(seed)
    config = create_student_config({"vocab_size": 5})
    embedding = PhaseEmbedding(5, 384, has_radii=True)
    embedding.reset(config)
    trainable = TrainableEmbedding(embedding, config)
    trainable.vectors.data.normal_(std=scale)
    ids = torch.arange(5)
    expected = trainable.apply_radii(from_polar(torch.zeros(5, 192), 1.0), ids)
    assert expected.norm(dim=1).tolist() == pytest.approx([192**0.5] * 5, rel=1e-3)
    assert (trainable.quantize()(ids) - expected).norm() < 0.01 * expected.norm()


def test_initial_student_computes_weighted_mean():
    torch.manual_seed(0)
    plain = dict.fromkeys(("pair_rows", "repeat_rows", "place_rows", "head_width", "exact_word_size"), 0)
    config = create_student_config({"vocab_size": 50, "coupling_init_scale": 0.0, **plain})
    model = grt.GRTModel(config)
    content = get_content_pair_mask(config).repeat_interleave(2)
    vectors = from_polar(torch.rand(50, 192) * 6.28, 1.0)
    log_weights = torch.linspace(-1.5, 1.5, 50)
    init_weighted_mean(model, vectors, log_weights)
    ids = torch.randint(5, (10, 30)).add(5 * torch.randperm(10)[:, None]).view(1, -1)
    actual = model(ids).last_hidden_state.mean(1)[0] / model.final_norm.scale

    def compute_cosine(power):
        expected = (power * log_weights[ids[0]]).softmax(0) @ vectors[ids[0]]
        return torch.cosine_similarity(actual[content], expected[content], 0)

    assert compute_cosine(1) > max(0.98, compute_cosine(0), compute_cosine(2))


def test_pairs_are_counted_within_texts(tmp_path):
    store = TokenStore(tmp_path)
    store.append([[1, 2, 3]] * 9 + [[2, 3], [4, 5]])
    expected = compute_pair_keys(torch.tensor([2, 1]), torch.tensor([3, 2]))
    assert rank_bigrams(store, torch.ones(6)).tolist() == expected.tolist()


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), min_size=1, max_size=30, unique=True))
def test_bigram_offsets_survive_quantization(pairs):
    torch.manual_seed(0)
    config = create_student_config({"vocab_size": 31, "pair_rows": 24})
    ids = torch.tensor(pairs)
    table = BigramPhaseOffsets(config)
    table.reset(config)
    insert_keys(table, compute_pair_keys(*ids.T))
    trainable = TrainableBigramOffsets(table)
    rows = table.compute_indices(ids, ids >= 0)[:, 1]
    trainable.angles.data.normal_()
    assert rows[0] >= 0 and (rows >= 0).sum() == (table.keys >= 0).sum()
    assert (trainable.quantize()(rows) - trainable(rows)).norm() < 0.13 * trainable(rows).norm()


def test_row_optimizer_updates_used_rows_with_each_column_groups_rate():
    table = torch.zeros(5, 4, requires_grad=True)
    optimizer = RowRMSprop([table], 0.1, torch.eye(2).repeat_interleave(2, 0), torch.tensor([1, 0.25]))
    rows = torch.nn.functional.embedding(torch.tensor([1, 3]), table, sparse=True)
    (rows * torch.tensor([1, -1, 500, 500])).sum().backward()
    optimizer.step()
    step = [value * 0.1 / 2**0.5 for value in (-1, 1, -0.25, -0.25)]
    torch.testing.assert_close(table.data, torch.tensor([[0] * 4, step, [0] * 4, step, [0] * 4]))
