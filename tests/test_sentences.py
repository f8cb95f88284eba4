"""Prose among tags, the token limit that grows, and names that are no captions."""

import json
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import IMAGE, caption, caption_set, make_job, write

from tagloom.engine.captions.caption import parse_caption
from tagloom.engine.captions.limit import TokenTruncate
from tagloom.engine.captions.recipe import CaptionRecipe
from tagloom.engine.captions.tokenizer import t5_tokenizer
from tagloom.engine.dataset.editing.caption_files import CaptionFiles
from tagloom.engine.dataset.editing.fields import Fields, fields_of, save_fields, stamp_of
from tagloom.engine.dataset.formats.file_names import words_of
from tagloom.engine.dataset.formats.reading import read_dataset
from tagloom.engine.dataset.views import show_draw
from tagloom.engine.errors import TagloomError
from tagloom.engine.runs.upgrading import upgraded_header
from tagloom.engine.settings import DatasetSettings

WAITS = "A red tram waits at the stop, and its doors are open."
SENTENCES = [WAITS, "Tired, cold, and wet, Anna waits for the last tram!", 'The sign above the door reads "Open."']
TAGS = ["fog", "wet street", "name (series)", "^_^", "d.va", "1,200 people", "k-on!", "16:9"]


@pytest.fixture(scope="module")
def encode(models):
    from transformers import CLIPTokenizerFast

    tokenizer = CLIPTokenizerFast.from_pretrained(models["sd15"] / "tokenizer")
    return lambda text: tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def drawn(text, times=60, **settings):
    return {draw.caption for draw in caption_set([parse_caption(text)], multiply=times, **settings).preview()}


@pytest.mark.parametrize(
    "text",
    [
        f"{WAITS} It is night. The mood is calm, quiet.",
        "Dr. Smith, a tall man, holds a U.S. flag in his left hand, smiling, e.g. at us.",
        'A sign on the wall reads "Stop!" in red, bold, tall letters, above the door.',
        f"{WAITS} The sky above the roofs is grey, and the street, which is wet, is",
        f"ohwx, {WAITS}",
        "Is the tram late again, or early, or gone? Nobody here knows, says the man.",
        "一个女孩坐在公园的长椅上，微笑，看书，喝茶。",
    ],
)
def test_prose_is_never_shuffled_or_dropped_out(text):
    assert drawn(text, shuffle_tags=True, tag_dropout=0.5) == {text}


@pytest.mark.parametrize(
    ("text", "form"),
    [
        (f"{WAITS} a, b, c", f"{WAITS} {{}}"),
        (f"{WAITS}, a, b, c", f"{WAITS}, {{}}"),
        (f"{WAITS}\na, b, c.", f"{WAITS} {{}}."),
        (f"Tram, a, b, c\n{WAITS}", f"Tram, {{}}, {WAITS}"),
        (f"ohwx, {WAITS} a, b, c. {WAITS}", f"ohwx, {WAITS} {{}}. {WAITS}"),
        (f"m, x. {WAITS} a, b, c", f"m, x. {WAITS} {{}}"),
        ("A red tram waits at the stop, and\nits doors are open. a, b, c", f"{WAITS} {{}}"),
    ],
)
def test_tags_are_shuffled_on_their_own_side_of_a_sentence(text, form):
    assert drawn(text, shuffle_tags=True) == {form.format(", ".join(order)) for order in permutations("abc")}


@pytest.mark.parametrize(
    "text", ["Hatsune Miku, hand on own left hip, k-on!, smile", "m, x, c.c.", "m, x, ...", "2020,1girl,solo"]
)
def test_tags_with_marks_stay_tags(text):
    assert parse_caption(text).pieces == [piece.strip() for piece in text.split(",")]


@st.composite
def mixed_captions(draw):
    parts = []
    for sentence in [*draw(st.lists(st.sampled_from(SENTENCES), max_size=4)), ""]:
        if tags := draw(st.lists(st.sampled_from(TAGS), max_size=12)):
            parts.append(", ".join([*tags, "last"]) + draw(st.sampled_from([".", "," if sentence else ""])))
        parts.append(sentence)
    return " ".join(filter(None, parts))


@given(mixed_captions())
def test_a_caption_that_is_not_shuffled_is_trained_as_it_was_written(text):
    assert drawn(text, 1, max_tokens=300) == {text}


@given(mixed_captions(), st.integers(1, 75), st.booleans(), st.sampled_from(["clip", "t5"]))
def test_the_tokens_that_are_trained_are_those_of_the_text_that_is_shown(encode, text, limit, balanced, tokenizer):
    settings = {"shuffle_tags": True, "tag_dropout": 0.2, "balanced_order": balanced, "tokenizer": tokenizer}
    captions = caption_set([parse_caption(text), caption("m", *"x" * 70)], max_tokens=limit, **settings)
    ids = captions.recipe.limit.tokens(captions.draft(captions.picks(0)))[0].ravel()
    draw = next(captions.preview())
    expected = encode(draw.caption) if tokenizer == "clip" else t5_tokenizer().encode(draw.caption).ids
    assert ids[ids >= 0].tolist() == expected
    assert draw.tokens == len(expected) <= limit


def test_a_first_sentence_that_is_too_long_is_cut_between_words_even_behind_other_text():
    long = "A tram waits, and " + "the long grey street runs down " * 20 + "to the sea."
    for lead in ("", "ohwx, ", "m, fog. "):
        (draw,) = caption_set([parse_caption(lead + long)], max_tokens=75).preview()
        assert f"{lead}{long}".startswith(f"{draw.caption} ")
        assert (draw.tokens, draw.shortened) == (75, True)


def test_max_caption_length_counts_the_text_as_it_is_trained():
    text = f"m, fog. {WAITS} a, b."
    for length, expected in ((len(text), text), (len(text) - 1, f"m, fog. {WAITS} a."), (10, "m, fog.")):
        one = parse_caption(text)._replace(max_caption_length=length)
        assert next(caption_set([one]).preview()).caption == expected


def test_previews_show_what_was_taken_for_a_sentence(tagloom, tmp_path):
    write(tmp_path, {"a.png": IMAGE, "a.txt": f"tram, fog. {WAITS}"})
    assert "kept whole as sentences: A red tram … are open." in tagloom("captions", tmp_path).out
    assert [tag["tag"] for tag in tagloom("exposure", tmp_path, "--json").records] == ["fog"]
    chips = show_draw(caption_set([parse_caption(f"{WAITS} fog")]), 0, 0).chips
    assert [chip[:2] for chip in chips] == [(WAITS, "sentence"), ("fog", "tag")]


def test_the_editor_keeps_sentences_and_the_full_stop(tmp_path):
    write(tmp_path, {"a.png": IMAGE, "a.txt": f"tram, fog. {WAITS}"})
    files = CaptionFiles(read_dataset(DatasetSettings(tmp_path))).of(str(tmp_path / "a.png"))
    lines = fields_of(files).tags.replace("fog", "fog\nnight").replace("red", "blue") + "\nIt is late."
    save_fields(files, Fields("tram", lines), stamp_of(files))
    assert (tmp_path / "a.txt").read_text() == f"tram, fog, night. {WAITS.replace('red', 'blue')} It is late."


@given(st.lists(st.integers(1, 9), max_size=40), st.booleans(), st.sampled_from(["", WAITS]))
def test_the_default_limit_loses_nothing_and_takes_no_chunk_too_many(encode, sizes, shuffled, sentence):
    text = ", ".join(["m", *("cat " * size for size in sizes)]) + (f". {sentence}" if sentence else "")
    captions = caption_set([parse_caption(text)], multiply=30, shuffle_tags=shuffled, trigger="ohwx").counted_by()
    draws = list(captions.preview())
    room = captions.recipe.limit.room
    assert room == 300 or not any(draw.dropped or draw.shortened for draw in draws)
    if room > 75:
        tighter = caption_set([parse_caption(text)], trigger="ohwx", max_tokens=room - 75)
        # A shuffle may leave a long tag just short of room at the end of each chunk.
        waste = (room // 75 - 2) * 15 if shuffled else 0
        cut = next(tighter.preview())
        assert cut.dropped or cut.shortened or (shuffled and len(encode(draws[0].caption)) + waste > room - 75)


def test_the_default_limit_follows_rules_lines_and_wildcards():
    def room(text, **settings):
        return caption_set([parse_caption(text)], **settings).counted_by().recipe.limit.room

    words = "cat " * 70
    assert room(f"{words}, a b c d", shuffle_tags=True) == 75
    assert room(f"{words}, a b c d", trigger="ohwx") == 150
    assert room(f"{words}, a b c d e", remove_tags="a b *") == 75
    assert (room(f"{words}\n{words}a", one_line=True), room(f"{words}\n{words}a")) == (75, 150)
    assert room(f"{{{words}|{words}}}", wildcards=True) == 75
    assert room(f"{words}, {{a|a b c d e}}", wildcards=True) == 150
    assert room("cat " * 999) == 300


def test_training_takes_the_limit_that_previews_show(tagloom, tmp_path, models):
    write(tmp_path, {"a.png": IMAGE, "a.txt": ", ".join(f"tag {number}" for number in range(30))})
    (shown,) = tagloom("captions", tmp_path, "--json").records
    job = make_job(tmp_path, models["sd15"])
    assert (job.captions.recipe.limit.room, shown["dropped"]) == (150, [])
    assert json.loads(next(job.captions.preview()).to_json()) == shown
    truncated = caption_set([caption("cat " * 99)], CaptionRecipe().then(TokenTruncate()))
    assert truncated.counted_by().recipe.limit.room == 75


def test_wildcards_nest_to_any_depth():
    assert drawn("m, " + "{" * 500 + "a" + "|a}" * 500, wildcards=True) == {"m, a"}


def test_a_place_for_the_trigger(tmp_path, models):
    assert drawn("m, x, [trigger]", trigger="ohwx") == {"ohwx, m, x"}
    assert drawn("[trigger] waits at the stop, cold, and wet.", trigger="ohwx", shuffle_tags=True) == {
        "ohwx waits at the stop, cold, and wet."
    }
    plain = parse_caption("a [trigger] dog, [trigger], x")._replace(regularises=True)
    assert next(caption_set([plain], trigger="ohwx").preview()).caption == "a dog, x"
    with pytest.raises(TagloomError, match=r"a\.png.*no trigger is set"):
        make_job(write(tmp_path, {"a.png": IMAGE, "a.txt": "a photo of [trigger]"}), models["sd15"])


def test_only_rules_that_match_nothing_are_named(tagloom, tmp_path):
    write(tmp_path, {"a.png": IMAGE, "a.txt": "m, Long_Hair, {red|blue} hat, {x|y}"})
    rules = ["--rename_tags", "long hair -> mane, m -> n", "--tag_weights", "mane: 2, tale: 2"]
    err = tagloom("captions", tmp_path, "--wildcards", "--remove_tags", "* hat, y, * shoe", *rules).err
    assert [line.split("'")[1] for line in err.splitlines()] == ["* shoe", "tale"]


@pytest.mark.parametrize(
    "stem",
    [
        *("001", "IMG_0042", "DSC01234", "_DSF1234", "PXL_20240102_101530123.MP", "IMG-20240102-WA0007", "image (3)"),
        *("118234567_p0_master1200", "GXk3aB9bQAAx7Zp", "FzKqWbXaIAEtRpL", "F_3k-aB9bQAx7Zp", "8f3kq2zv9x1a1"),
        *("ComfyUI_00001_", "00012-3456789012", "Screenshot 2026-01-02 at 10.15.30", "frame_0001", "IMG_0042 copy"),
        *("sample_d41d8cd98f00b204e9800998ecf8427e", "__tram_drawn_by_x__d41d8cd98f00b204e9800998ecf8427e"),
        *("123e4567-e89b-12d3-a456-426614174000", "pexels-tram-1234", "2026-01-02 10.15.30", "AdobeStock_123456"),
    ],
)
def test_a_name_that_a_program_made_is_no_caption(stem):
    assert words_of(stem) is None


@pytest.mark.parametrize(
    "name",
    [
        *("ohwx", "k4t3lyn", "r2d2", "1girl", "HatsuneMiku", "A_Red_Cat_In_A_Hat", "photo of a tram", "facade", "猫"),
        *("a tram, 1920s", "route 66", "decade", "tram, 123456"),
    ],
)
def test_a_name_that_someone_typed_is_a_caption(name):
    assert words_of(f"{name}_001") == name


def test_a_run_of_format_2_goes_on_with_the_captions_that_it_began_with():
    """The expected text is what that release drew."""
    rules = {"step": "tag_rules", "trigger": "ohwx", "underscores_to_spaces": True}
    stored = {"seed": 0, "steps": [{"step": "caption_variants", "wildcards": True}, rules]}
    stored = upgraded_header({"recipe": stored})["recipe"]
    one = caption("a [trigger]", "score_9", "{{b}}", "{" * 9 + "a" + "|a}" * 9)
    for recipe in (CaptionRecipe.from_json(stored), CaptionRecipe.from_json(CaptionRecipe.from_json(stored).to_json())):
        assert next(caption_set([one], recipe).preview()).caption == "ohwx, a [trigger], score 9, {{b}}, {a|a}"


@pytest.mark.parametrize("noise", ["\xa0", "\u3000", "\u200b", "\x1b[0m"])
def test_invisible_characters_do_not_hide_a_sentence(noise):
    text = "ohwx, 1girl, {0}A woman waits at a tram stop, holding an umbrella.{0} night, rain"
    assert parse_caption(text.format(noise)) == parse_caption(text.format(""))
