import hashlib
import math
from collections import Counter
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import caption, caption_set
from scipy.stats import chisquare

from tagloom.engine.captions.limit import Limit
from tagloom.engine.captions.recipe import CaptionRecipe
from tagloom.engine.captions.shuffle import Shuffle
from tagloom.engine.errors import TagloomError

SHUFFLE_NODE = Shuffle(shuffle_tags=True, keep_tags=1, weighted_shuffle=False)
WEIGHTED_NODE = Shuffle(shuffle_tags=True)


def chances(weights, before=(), after=()):
    """The exact chance of each caption when tags are drawn one by one in proportion to weight."""
    return {
        ", ".join((*before, *order, *after)): math.prod(
            weights[tag] / sum(weights[later] for later in order[place:]) for place, tag in enumerate(order)
        )
        for order in permutations(weights)
    }


def assert_follows(draws, expected):
    counts = Counter(draw.caption for draw in draws)
    assert set(counts) == set(expected)
    total = sum(counts.values())
    assert chisquare([counts[text] for text in expected], [total * p for p in expected.values()]).pvalue > 1e-3


def many(one, **settings):
    return caption_set([one] * 200, multiply=10, **settings).preview(0, 15)


def test_plain_shuffle_is_uniform():
    assert_follows(many(caption("m", *"abcd"), shuffle_tags=True), chances(dict.fromkeys("abcd", 1), ["m"]))


def test_one_image_is_uniform_over_epochs():
    draws = caption_set([caption("m", *"abc")], shuffle_tags=True).preview(0, 1200)
    assert_follows(draws, chances(dict.fromkeys("abc", 1), ["m"]))


def test_kept_tags_and_tail_stay():
    draws = many(caption("m", "k", "l", *"abc", tail="end"), shuffle_tags=True, keep_tags=2)
    assert_follows(draws, chances(dict.fromkeys("abc", 1), "mkl", ["end"]))


@pytest.mark.parametrize("scale", [1, 1e-300, 1e300])
def test_weighted_shuffle_has_the_exact_chances_and_ignores_keep_tags(scale):
    weights = {"a": 2, "b": 1, "c": 0.4, "d": 3.5}
    one = caption("m", *weights, weights=[weight * scale for weight in weights.values()])
    assert_follows(many(one, keep_tags=2), chances(weights, ["m"]))


def test_weight_zero_comes_last_in_any_order():
    draws = many(caption("", "y", "a", "z", weights=[0, 1e-200, 0]))
    assert_follows(draws, {"a, y, z": 0.5, "a, z, y": 0.5})


def test_inherited_weights_order_the_rest_of_a_plain_caption():
    one = caption("m", "k", "a", "b", weights=[1, 3, 1], weighted=False)
    assert_follows(many(one, shuffle_tags=True, keep_tags=1), chances({"a": 3, "b": 1}, "mk"))
    assert {draw.caption for draw in many(one)} == {"m, k, a, b"}


def test_images_and_repeats_are_independent():
    draws = list(caption_set([caption("m", "a", "b")] * 2, multiply=2, shuffle_tags=True).preview(0, 1600))
    patterns = Counter(tuple(draw.caption for draw in draws[start : start + 4]) for start in range(0, len(draws), 4))
    assert len(patterns) == 16
    assert chisquare(list(patterns.values())).pvalue > 1e-3


@pytest.mark.parametrize(
    ("fields", "settings", "orders"),
    [
        ({}, {}, 1),
        ({"shuffle_tags": True}, {}, 6),
        ({"shuffle_tags": True}, {"keep_tags": 1}, 2),
        ({"shuffle_tags": False}, {"shuffle_tags": True}, 1),
        ({"shuffle_tags": False, "weighted": True}, {}, 1),
        ({"weighted": True}, {"weighted_shuffle": False}, 1),
        ({"shuffle_tags": True}, {"recipe": CaptionRecipe()}, 6),
        ({"weighted": True}, {"recipe": CaptionRecipe()}, 1),
    ],
)
def test_who_decides_whether_to_shuffle(fields, settings, orders):
    seen = {draw.caption for draw in caption_set([caption("m", *"abc", **fields)], multiply=200, **settings).preview()}
    assert len(seen) == orders
    assert "m, a, b, c" in seen


@given(
    st.integers(0, 2**53 - 1), st.integers(0, 10**9), st.lists(st.integers(0, 40), min_size=1, max_size=6), st.data()
)
def test_a_draw_depends_on_no_other_image_or_epoch(seed, epoch, sizes, data):
    whole = caption_set([caption("m", *map(str, range(size))) for size in sizes], seed=seed, shuffle_tags=True)
    row = data.draw(st.integers(0, len(sizes) - 1))
    (alone,) = whole.only([whole.dataset.examples[row]]).preview(epoch + 1)
    assert alone == list(whole.preview(epoch, 2))[len(sizes) + row]
    assert sorted(alone.caption.split(", ")[1:] + alone.dropped) == sorted(map(str, range(sizes[row])))


def test_orders_are_the_documented_function_of_the_key():
    """Stored runs resume on these orders. Worked out here with Python's integers, so it holds on any platform."""

    def key(*parts):
        state = 0
        for part in parts:
            if isinstance(part, str):
                part = int.from_bytes(hashlib.blake2b(part.encode(), digest_size=8).digest(), "little")
            state = ((state ^ part) + 0x9E3779B97F4A7C15) % 2**64
            state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
            state ^= state >> 31
        return state

    tags = "abcdefghij"
    for draw in caption_set([caption("m", *tags)] * 2, multiply=2, seed=7, shuffle_tags=True).preview(3, 2):
        sample = key(key(7, draw.image), draw.epoch, draw.repeat)
        order = sorted(tags, key=lambda tag: -key(sample, "shuffle", tags.index(tag) + 1))
        assert draw.caption == ", ".join(["m", *order])


def test_either_shuffle_node_alone_shuffles_every_caption():
    plain, weighted = caption("m", *"abc"), caption("m", *"abc", weights=[9, 1, 1])
    assert_follows(many(plain, recipe=CaptionRecipe().then(WEIGHTED_NODE)), chances(dict.fromkeys("abc", 1), "m"))
    assert_follows(many(weighted, recipe=CaptionRecipe().then(SHUFFLE_NODE)), chances(dict.fromkeys("bc", 1), "ma"))


def test_both_shuffle_nodes_in_either_order_equal_the_command_line():
    expected = CaptionRecipe.from_settings({"shuffle_tags": True, "keep_tags": 1})
    captions = [caption("m", *"abcdef"), caption("m", *"abcdef", weights=range(6))]
    for first, second in permutations([SHUFFLE_NODE, WEIGHTED_NODE]):
        wired = CaptionRecipe().then(first).then(second).then(Limit())
        assert list(caption_set(captions, wired).preview(0, 5)) == list(caption_set(captions, expected).preview(0, 5))
        assert CaptionRecipe.from_json(wired.to_json()) == wired


def test_a_shuffle_after_the_cut_says_to_swap():
    with pytest.raises(TagloomError, match="Swap"):
        CaptionRecipe().then(Limit()).then(WEIGHTED_NODE)
