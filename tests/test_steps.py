"""Dropout, tag rules, lines, wildcards and balanced order."""

import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import IMAGE, caption, caption_set, write

from tagloom.engine.captions.caption import parse_caption
from tagloom.engine.captions.dropout import TagDropout
from tagloom.engine.captions.limit import Limit
from tagloom.engine.captions.recipe import CaptionRecipe
from tagloom.engine.captions.rules import TagRules
from tagloom.engine.captions.shuffle import Shuffle
from tagloom.engine.errors import TagloomError


def shares(one, **settings):
    counts = Counter(draw.caption for draw in caption_set([one], multiply=4000, **settings).preview())
    return {text: count / 4000 for text, count in counts.items()}


def near(expected):
    return pytest.approx(expected, abs=0.025)


def test_tag_dropout_is_independent_and_spares_the_main_prompt_kept_tags_and_tail():
    expected = {"m, k, a, b, end": 0.49, "m, k, a, end": 0.21, "m, k, b, end": 0.21, "m, k, end": 0.09}
    assert shares(caption("m", "k", "a", "b", tail="end"), tag_dropout=0.3, keep_tags=1) == near(expected)


def test_caption_dropout_and_a_files_own_chance():
    assert shares(caption("m", "a"), caption_dropout=0.2, trigger="t") == near({"t, m, a": 0.8, "": 0.2})
    assert shares(caption("m", cond_dropout=0.0), caption_dropout=1) == {"m": 1}
    assert shares(caption("m", cond_dropout=0.5), recipe=CaptionRecipe()) == near({"m": 0.5, "": 0.5})


@given(st.integers(0, 999), st.booleans(), st.sampled_from([{"tag_dropout": 0.4}, {"remove_tags": "c, f"}]))
def test_losing_tags_changes_no_other_order(seed, weighted, loss):
    one = caption("m", *"abcdefgh", weights=range(1, 9) if weighted else None)
    whole, thinned = (next(caption_set([one], seed=seed, shuffle_tags=True, **s).preview()) for s in ({}, loss))
    left = thinned.caption.split(", ")
    assert left == [tag for tag in whole.caption.split(", ") if tag in left]
    assert thinned.dropped == []


@pytest.mark.parametrize(
    ("text", "settings", "expected"),
    [
        ("a cat, x", {"trigger": "ohwx"}, "ohwx, a cat, x"),
        ("a cat, ohwx, x", {"trigger": "ohwx"}, "ohwx, a cat, x"),
        ("ohwx cat, x", {"trigger": "ohwx"}, "ohwx cat, x"),
        ("ohwxy, x", {"trigger": "ohwx"}, "ohwx, ohwxy, x"),
        ("1girl, x", {"trigger": "ohwx,1girl"}, "ohwx, 1girl, x"),
        ("", {"trigger": "none"}, "none"),
        ("a cat sits on a mat, x", {"trigger": "t", "max_tokens": 4}, "t, a cat"),
        ("m, Water_Mark, x", {"remove_tags": "water mark"}, "m, x"),
        ("watermark, x, y", {"remove_tags": "watermark"}, "x, y"),
        ("a girl with red hair, red_hair, x", {"remove_tags": "* hair"}, "a girl with red hair, x"),
        ("m, ?, x, [a], a, *_*, b_c", {"remove_tags": "?, [a]*, *_*"}, "m, x, a, b_c"),
        ("1girl, grin, x, smile", {"rename_tags": "1girl -> woman, grin->smile"}, "woman, smile, x"),
        ("m, >_<, =_=", {"rename_tags": ">_< -> wince, =_= -> -_-"}, "m, wince, -_-"),
        (
            "long_hair, ^_^, o_o, (o)_(o), a_b_c, v_arms",
            {"underscores_to_spaces": True},
            "long hair, ^_^, o_o, (o)_(o), a b c, v arms",
        ),
        ("my_char, red_hat, red hat", {"underscores_to_spaces": True, "trigger": "my_char"}, "my_char, red hat"),
    ],
)
def test_tag_rules(text, settings, expected):
    assert next(caption_set([parse_caption(text)], **settings).preview()).caption == expected


def test_rules_reweight_the_shuffle():
    expected = {"m, 16:9, b": 0.75, "m, b, 16:9": 0.25}
    assert shares(caption("m", "16:9", "b"), tag_weights="16:9: 1.5, * = 0.5", shuffle_tags=True) == near(expected)


@pytest.mark.parametrize("rules", [{"rename_tags": "a"}, {"tag_weights": "a: 0,5"}, {"tag_weights": "a: -1"}])
def test_a_bad_rule_is_refused(rules):
    with pytest.raises(TagloomError, match=next(iter(rules))):
        TagRules(**rules)


def test_rules_in_a_config_file_may_be_lists_and_mappings(tagloom, tmp_path):
    config = "remove_tags: [x, y]\nrename_tags:\n  a: b\ntag_weights:\n  - b: 0\nshuffle_tags: true"
    write(tmp_path, {"d/a.png": IMAGE, "d/a.txt": "m, a, x, y, z", "c.yaml": config})
    records = tagloom("captions", tmp_path / "d", "--config", tmp_path / "c.yaml", "--epochs", 9, "--json").records
    assert {record["caption"] for record in records} == {"m, z, b"}


def test_steps_run_as_wired():
    one, cut = caption("m", "a", "b", "c"), Limit(max_tokens=5)
    remove = TagRules(remove_tags="a")
    assert shares(one, recipe=CaptionRecipe().then(remove).then(cut)) == {"m, b, c": 1}
    assert shares(one, recipe=CaptionRecipe().then(cut).then(remove)) == {"m, b": 1}
    assert shares(one, recipe=CaptionRecipe().then(cut).then(TagRules(trigger="t"))) == {"t, m, a": 1}
    assert shares(one, recipe=CaptionRecipe().then(TagDropout(1)).then(Shuffle(True, 1))) == {"m, a": 1}
    with pytest.raises(TagloomError, match="Tag Dropout"):
        CaptionRecipe().then(TagDropout(1)).then(TagDropout(1))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "a {red|blue} hat, {x|y}",
            dict.fromkeys(["a red hat, x", "a red hat, y", "a blue hat, x", "a blue hat, y"], 0.25),
        ),
        ("m, {a, b|c}, z", {"m, a, b, z": 0.5, "m, c, z": 0.5}),
        ("{m, a|n}, {x|}", dict.fromkeys(["m, a, x", "m, a", "n, x", "n"], 0.25)),
        ("m, {a|{b|c}}", {"m, a": 0.5, "m, b": 0.25, "m, c": 0.25}),
        ("m, :{, {plain}, :|", {"m, :{, {plain}, :|": 1}),
    ],
)
def test_wildcards(text, expected):
    assert shares(parse_caption(text), wildcards=True) == near(expected)
    assert shares(parse_caption(text)) == {text: 1}


def test_one_line_keeps_the_folders_tags(tagloom, tmp_path):
    write(tmp_path, {"a.png": IMAGE, "a.txt": "m, a\r\n\r\nn, b\r\n", "global.yaml": "tags: [z]\nmultiply: 900"})
    counts = Counter(record["caption"] for record in tagloom("captions", tmp_path, "--one_line", "--json").records)
    assert counts == pytest.approx({"m, a, z": 450, "n, b, z": 450}, abs=45)


@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=90),
    st.sampled_from([12, 30, 75, 150]),
    st.sampled_from([{}, {"shuffle_tags": True}, {"shuffle_tags": True, "truncate": "hard"}]),
    st.integers(0, 1000),
)
def test_balanced_order_shows_every_tag_in_any_run_of_nearly_the_fewest_epochs(sizes, limit, settings, start):
    tags = [
        " ".join([f"{chr(97 + n // 26)} {chr(97 + n % 26)}", *["cat"] * (size - 1)]) for n, size in enumerate(sizes)
    ]
    captions = caption_set([caption("m", "k", *tags)], keep_tags=1, max_tokens=limit, balanced_order=True, **settings)
    # Each tag costs its words and a comma. The last needs no comma, and "m, k," takes four tokens.
    fewest = math.ceil(sum(size + 2 for size in sizes) / (limit - 3))
    allowed = math.ceil(fewest * (1.1 if limit > 12 else 1.6)) + 1
    draws = list(captions.preview(start, allowed))
    assert {tag for draw in draws for tag in tags if tag not in draw.dropped} == set(tags)
    assert all(draw.caption.startswith("m, k") and draw.tokens <= limit for draw in draws)


@pytest.mark.parametrize("limits", [({}, {"max_tokens": 21}), ({"max_caption_length": 31}, {})])
def test_balanced_order_needs_exactly_the_fewest_turns_and_repeats_count(limits):
    tags = list("abcdefghijklnopqrstuvwxyzBCDEF"[:25])
    one = caption("m", *tags, **limits[0])  # ten of the 25 fit at a time
    for multiply, epochs in ((1, 3), (3, 1)):
        draws = caption_set([one], multiply=multiply, shuffle_tags=True, balanced_order=True, **limits[1]).preview(
            7, epochs
        )
        assert {tag for draw in draws for tag in draw.caption.split(", ")} == {"m", *tags}


def test_balanced_order_leaves_a_caption_that_fits_alone():
    plain, balanced = (
        caption_set([caption("m", *"abcde")], shuffle_tags=True, balanced_order=b) for b in (False, True)
    )
    assert list(plain.preview(0, 9)) == list(balanced.preview(0, 9))
