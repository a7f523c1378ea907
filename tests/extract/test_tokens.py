"""A long text is tokenised in chunks, and must get the ids that it gets whole."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, strategies as st
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from actstore.extract.plan import tokens

WORDS = ["the ", "dragon", " ", "\n", "a", "12", "図書館", "🦉", "e\u0301", "<s>", "slept. "]
RUNS = st.lists(st.tuples(st.sampled_from(WORDS), st.sampled_from([1, 1, 2, 7, 300])), min_size=20, max_size=200)


@pytest.fixture(scope="module", params=["byte level", "one long word", "unigram", "wordpiece"])
def tokenizer(request):
    """The kinds that GPT-2, Llama 2, T5 and BERT have."""
    how = {"vocab_size": 90, "special_tokens": ["<unk>", "<s>"], "show_progress": False}
    made, trainer = Tokenizer(models.BPE(unk_token="<unk>")), trainers.BpeTrainer(**how)
    if request.param == "byte level":
        digits = pre_tokenizers.Split(Regex(r"\d{1,3}"), "isolated")
        made.pre_tokenizer = pre_tokenizers.Sequence([digits, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    elif request.param == "one long word":
        made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif request.param == "unigram":
        made, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(unk_token="<unk>", **how)
        made.normalizer, made.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    else:
        made, trainer = Tokenizer(models.WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer(**how)
        made.normalizer, made.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    random = np.random.default_rng(0)
    made.train_from_iterator(["".join(random.choice([*WORDS, "aaaa"], 30)) for _ in range(50)], trainer)
    return made


@pytest.fixture(autouse=True, scope="module")
def small_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokens, "CHUNK_CHARACTERS", 1024)
        patch.setattr(tokens, "OVERLAP_CHARACTERS", 512)
        yield


def tokeniser_of(tokenizer):
    return tokens.Tokeniser(SimpleNamespace(name="made", require_tokenizer=lambda: tokenizer))


@given(RUNS)
def test_chunks_give_the_tokens_of_the_whole_text(tokenizer, runs):
    text = "".join(word * count for word, count in runs)
    whole = tokenizer.encode(text, add_special_tokens=False)
    chunked, locators = tokeniser_of(tokenizer)(["a", text], 0, None)
    assert chunked.ids[chunked.bounds[1] :].tolist() == whole.ids
    assert list(map(locators[1].start, range(len(whole)))) == [start for start, _ in whole.offsets]
    assert list(map(tuple, locators[1].offsets())) == whole.offsets


@pytest.mark.parametrize("word", ["the dragon slept. ", "a"])
def test_a_text_that_is_cut_is_counted_exactly_and_never_held_whole(tokenizer, word):
    text, lengths = word * (20_000 // len(word)), []

    def encode_batch(texts, **options):
        lengths.extend(map(len, texts))
        return tokenizer.encode_batch(texts, **options)

    whole = tokenizer.encode(text, add_special_tokens=False).ids
    watched = SimpleNamespace(encode_batch=encode_batch, encode_batch_fast=encode_batch, model=tokenizer.model)
    cut, _ = tokeniser_of(watched)([text], 0, 16)
    assert (cut.counts.tolist(), cut.ids[:16].tolist()) == ([len(whole)], whole[:16])
    assert len(cut.ids) <= 20
    if word != "a" or isinstance(tokenizer.model, models.BPE):  # the others must see all of an endless word
        assert max(lengths) <= 1024
