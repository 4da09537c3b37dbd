"""Inputs, random weights and reference outputs for a small model with the optional layers."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import TokenizersBackend

from grt import formulas

WORDS = list("abcdefghijkl")  # the first four are unknown text, and f shares the stem of g
OPTIONS = {
    "pair_rows": 120,
    "repeat_rows": 3,
    "place_rows": 3,
    "head_width": 16,
    "exact_word_size": 8,
    "token_radii": True,
}
SMALL_CONFIG = {"vocab_size": len(WORDS), "is_causal": False, "num_hidden_layers": 1}
TEXTS = ["e f g e e e h a b c k a b c d d l j i h", "", "b", "l k j e l"]
IDS = torch.tensor([[4, 5, 6, 4, 4, 4, 0, 1, 2, 9], [7, 7, 7, 3, 3, 11, 10, 9, 8, 7]])
MASK = torch.tensor([[1] * 10, [0, 0, 1, 1, 0, 1, 1, 1, 1, 0]])


def randomize_weights(model):
    """Set every weight and table of a small model to random values that affect its output."""
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) * 0.2
    if (bigrams := model.pair_turns) is not None:
        ids = torch.arange(model.config.vocab_size)
        keys = formulas.compute_pair_keys(ids[:, None], ids).flatten()
        for half, half_keys in enumerate((keys[0::2], keys[1::2])):
            bigrams.keys[formulas.compute_pair_slots(half_keys, len(bigrams.keys))[half]] = half_keys
        bigrams.codes.random_(256)
        bigrams.row_steps.uniform_(0, 0.2)
    if model.config.token_radii:
        model.embedding.radius_codes.random_(256)
    if model.config.exact_word_size:
        model.head.words.stems[:4] = -1
        model.head.words.stems[5] = 6
    return model


def compute_expected(model, rows):
    weights = {name: w.double() if w.is_floating_point() else w for name, w in model.state_dict(keep_vars=True).items()}
    return torch.stack([formulas.compute_sentence_vector(ids, weights, model.config) for ids in rows])


def remove_padding(ids, mask):
    return [row[row_mask.bool()] for row, row_mask in zip(ids, mask, strict=True)]


def compute_expected_for_texts(model, texts):
    rows = [torch.tensor([WORDS.index(word) for word in text.split()], dtype=torch.long) for text in texts]
    return compute_expected(model, rows).detach().numpy()


def save_checkpoint(model, directory):
    """Save `model` with a tokenizer for `WORDS`."""
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="a"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    TokenizersBackend(tokenizer_object=backend, pad_token="a").save_pretrained(directory)
    model.save_pretrained(directory)
    return directory
