"""A token's characters, against the offsets that the tokenizer itself gives."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from actstore.models.model import find_model
from actstore.models.spelling import exact_vocabulary
from actstore.store.format.vocabulary import Vocabulary
from actstore.store.read.characters import character_spans

WORDS = ["The ", "dragon", " ", "\n", "a", "12", "図書館", "🦉", "é", "slept. "]
TEXTS = st.lists(st.lists(st.sampled_from(WORDS), min_size=1, max_size=12).map("".join), min_size=1, max_size=4)


def spans(tokens, id_lists, texts, with_bytes=True, needed=1000):
    words = [token if isinstance(token, str) else token.decode(errors="replace") for token in tokens]
    partial = pa.array([None if isinstance(token, str) else token for token in tokens], pa.binary())
    table = pa.table({"token_ids": pa.array(id_lists, pa.large_list(pa.int32())), "text": pa.array(texts, pa.string())})
    vocabulary = Vocabulary(pa.array(words), partial if with_bytes else None)
    starts, ends = character_spans(vocabulary, table, np.full(len(table), needed))
    return list(zip(starts.to_pylist(), ends.to_pylist(), strict=True))


@given(TEXTS, st.booleans())
def test_tokens_that_spell_the_text_get_the_tokenizers_offsets(tiny, texts, with_bytes):
    model, texts = find_model(tiny), [f"a{text}" for text in texts]
    encodings = model.encode(texts)
    expected = [span for encoding in encodings for span in [(None, None), *encoding.offsets]]
    assert spans(exact_vocabulary(model), [[256, *e.ids] for e in encodings], texts, with_bytes) == expected


@pytest.fixture(scope="module")
def uncased():
    made = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    made.normalizer, made.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    made.decoder = decoders.WordPiece()
    trainer = trainers.WordPieceTrainer(vocab_size=50, special_tokens=["[UNK]", "[CLS]", "[SEP]"], show_progress=False)
    made.train_from_iterator(["the dragon slept. a12 図書館 e aa1a2e edragonslepthe"], trainer)
    return made


@given(TEXTS)
def test_tokens_without_case_and_accents_cover_their_words(uncased, texts):
    tokens = [uncased.decode([0, token], False)[len("[UNK]") :] for token in range(uncased.get_vocab_size())]
    for text in texts:
        encoding = uncased.encode(text)
        first, *got, last = spans(tokens, [[1, *encoding.ids, 2]], [text])
        assert first == last == (None, None)
        for token, (start, end), offsets in zip(encoding.ids, got, encoding.offsets, strict=True):
            expected = (None, None) if token == 0 else offsets
            assert (start if start is None else end - len(text[start:end].lstrip()), end) == expected


@pytest.mark.parametrize("needed", range(1, 12))
def test_the_first_tokens_get_their_characters_without_the_later_ones(needed):
    tokens = ["x", *(bytes([byte]) for byte in "🦉".encode())]
    ids = [0, 1, 2, 3, 4] * 3
    expected = [(start, start + 1) for start in (0, 1, 1, 1, 1, 2, 3, 3, 3, 3, 4)]
    assert spans(tokens, [ids], ["X🦉" * 3], needed=needed)[:needed] == expected[:needed]


def test_a_space_of_the_tokenizers_and_a_missing_text_cover_nothing():
    got = spans(["<s>", " Hi", " ", "1"], [[0, 1, 1], [0, 2, 3], None, [0, 1]], ["Hi Hi", "1", "x", None])
    assert got == [(None, None), (0, 2), (2, 5), (None, None), (None, None), (0, 1), (None, None), (None, None)]
