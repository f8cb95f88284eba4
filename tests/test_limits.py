import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import caption, caption_set

from tagloom.engine.captions.caption import clean
from tagloom.engine.captions.recipe import CaptionRecipe

AWKWARD = [
    "name (series)",
    "wow!",
    "^_^",
    ">_<",
    "c++",
    "🙂",
    "猫耳",
    "it's",
    "'s",
    "16:9",
    "&amp;",
    "é",
    "ΟΔΟΣ",
    "“hi”",
]
LETTERS = st.text("abcdefghijklmnopqrstuvwxyzAZ019 _-'!?().:é猫", min_size=1, max_size=24).map(clean).filter(bool)
TAGS = st.lists(st.sampled_from(AWKWARD) | LETTERS, max_size=40)


@pytest.fixture(scope="module")
def encode(models):
    """transformers' own fast tokenizer."""
    from transformers import CLIPTokenizerFast

    tokenizer = CLIPTokenizerFast.from_pretrained(models["sd15"] / "tokenizer")
    return lambda text: tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def drawn(one, **settings):
    captions = caption_set([one, caption("a wider neighbour", *["x"] * 45)], **settings)
    chunks = captions.recipe.limit.tokens(captions.draft(captions.picks(0)))[0].tolist()
    return next(captions.preview()), [[token for token in chunk if token >= 0] for chunk in chunks]


def test_the_bundled_vocabulary_gives_clips_published_ids():
    assert drawn(caption("Hello World!"))[1] == [[3306, 1002, 256]]
    assert drawn(caption("a photo of a cat"))[1] == [[320, 1125, 539, 320, 2368]]


@given(TAGS, st.integers(1, 75))
def test_whole_tags_end_before_the_first_tag_that_does_not_fit(encode, tags, limit):
    draw, (ids,) = drawn(caption("m", *tags), max_tokens=limit)
    fitting = next((n for n in range(len(tags)) if len(encode(", ".join(["m", *tags[: n + 1]]))) > limit), len(tags))
    assert (draw.caption, draw.dropped) == (", ".join(["m", *tags[:fitting]]), tags[fitting:])
    assert ids == encode(draw.caption)
    assert draw.tokens == len(ids)


@given(TAGS, st.sampled_from([1, 2, 3, 7, 20, 75, 150]))
def test_a_hard_cut_is_the_start_of_the_whole_captions_tokens(encode, tags, limit):
    whole = ", ".join(["m", *tags])
    draw, chunks = drawn(caption("m", *tags), max_tokens=limit, truncate="hard")
    assert [token for chunk in chunks for token in chunk] == encode(whole)[:limit]
    assert draw.tokens == min(limit, len(encode(whole)))
    assert whole.startswith(draw.caption)
    assert draw.caption.startswith(", ".join(["m", *tags[: len(tags) - len(draw.dropped)]]))


def test_a_hard_cut_names_the_tag_it_falls_in():
    draw, _ = drawn(caption("a cat", "red hat", "long blue scarf", "snow"), max_tokens=7, truncate="hard")
    assert (draw.caption, draw.dropped) == ("a cat, red hat, long", ["long blue scarf", "snow"])
    draw, _ = drawn(caption("a cat", "red hat", "snow"), max_tokens=5, truncate="hard")
    assert (draw.caption, draw.dropped) == ("a cat, red hat", ["snow"])


@given(TAGS, st.sampled_from([150, 225, 300]))
def test_long_captions_break_between_tags(encode, tags, limit):
    draw, chunks = drawn(caption("m", *tags), max_tokens=limit)
    pieces = ["m", *tags[: len(tags) - len(draw.dropped)]]
    expected = [[]]
    for piece in [*(f"{piece}," for piece in pieces[:-1]), pieces[-1]]:
        if len(expected[-1] + encode(piece)) > 75:
            expected.append([])
        expected[-1] += encode(piece)
    assert [chunk for chunk in chunks if chunk] == expected
    assert not draw.dropped or (chunks[-1] and len(chunks[-1] + encode(f", {draw.dropped[0]}")) >= 74)


@given(st.lists(st.sampled_from(AWKWARD) | LETTERS, min_size=1, max_size=30), st.integers(4, 75))
def test_a_long_main_prompt_is_cut_between_words(encode, words, limit):
    main = " ".join(["a", *words])
    draw, (ids,) = drawn(caption(main), max_tokens=limit)
    assert ids == encode(draw.caption)
    assert f"{main} ".startswith(f"{draw.caption} ")
    assert draw.shortened == (draw.caption != main)
    if draw.shortened:
        assert len(encode(" ".join(main.split()[: len(draw.caption.split()) + 1]))) > limit >= len(ids)


def test_a_long_main_prompt_without_spaces_is_not_lost(encode):
    draw, (ids,) = drawn(caption("女孩长发" * 50, "tag"))
    assert 70 < len(ids) <= 75
    assert (ids, draw.dropped) == (encode(draw.caption), ["tag"])


@given(st.lists(LETTERS, max_size=8), st.integers(1, 60), st.booleans(), st.sampled_from(["main prompt", ""]))
def test_max_caption_length_takes_whole_tags_until_one_does_not_fit(tags, length, shuffled, main):
    settings = {"shuffle_tags": shuffled, "max_tokens": 300}
    order = drawn(caption(main, *tags), **settings)[0].caption.split(", ")
    kept = order[: bool(main)]
    while len(kept) < len(order) and len(", ".join(order[: len(kept) + 1])) <= length:
        kept = order[: len(kept) + 1]
    assert drawn(caption(main, *tags, max_caption_length=length), **settings)[0].caption == ", ".join(kept)


def test_limits_hold_without_any_step():
    long, short = caption("m", *["word"] * 60), caption("m", "ab", "cd", max_caption_length=5)
    assert [draw.tokens for draw in caption_set([long, short], CaptionRecipe()).preview()] == [75, 3]


def test_a_marker_typed_in_a_caption_stays_text():
    assert max(drawn(caption("<|endoftext|>"))[1][0]) < 49406
