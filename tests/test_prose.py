"""Prose that no capital and full stop mark out, the tags around it, and triggers. The captions are model-written."""

import json
import re

import pytest
from kit import IMAGE, caption_set, write

from tagloom.engine.captions.caption import Caption, parse_caption
from tagloom.engine.captions.recipe import CaptionRecipe
from tagloom.engine.dataset.trained_tags import count_trained_tags
from tagloom.engine.report.probes import choose_probes
from tagloom.engine.runs.upgrading import upgraded_header

PROSE = [
    "A tall, thin, pale man leans on a fence, smoking, tired, alone.",
    "Two dogs stand in a field, muddy, wet, and happy.",
    "A fiddler, old, bent, tunes a violin, smiling, humming.",
    "A woman, who wears a hat, a scarf, gloves, and boots, crosses the road.",
    "In a bright, clean, empty hall, a red car is parked, gleaming, new.",
    "A close view of a clay pot, cracked at the rim, on dry ground.",
    "A tram waits at the stop. The sky, grey, heavy, is about to break. Its doors, red, worn, are open.",
]
OPENINGS = ["ohwx, ", "ohwx ", "3D render of ", "35mm photo, ", "</s><s>", "[trigger], ", ""]
TAGS = "1girl, solo, long hair, looking at viewer, hands on own hips, smile"


def drawn(text, **settings):
    captions = caption_set([parse_caption(text)], multiply=40, max_tokens=300, **settings)
    return {draw.caption for draw in captions.preview()}


def sentences(text):
    return [piece.text for piece in parse_caption(text).body if piece.is_sentence]


@pytest.mark.parametrize("opening", OPENINGS)
def test_prose_is_kept_however_it_opens(opening):
    for prose in PROSE:
        text = opening + prose.lower()
        assert drawn(text, shuffle_tags=True, tag_dropout=0.5) == {text.removeprefix("</s><s>")}


def test_prose_is_kept_wherever_it_is_cut_off():
    text = "The image shows a heron on a post, grey, thin, and still. Behind it stand reeds, mud, a boat, and a hut."
    for space in list(re.finditer(r",? ", text))[2:]:
        cut = text[: space.start()]
        assert drawn(cut, shuffle_tags=True, tag_dropout=0.5) == {cut}


@pytest.mark.parametrize(
    "text",
    [
        "ohwx, eine Frau mit langen braunen Haaren, lächelnd, müde, steht am Strand.",
        "ohwx, une femme aux longs cheveux bruns, souriante, debout sur une plage au soleil.",
        "一个女孩坐在公园的长椅上，微笑，看书",
    ],
)
def test_prose_of_other_languages(text):
    assert drawn(text, shuffle_tags=True) == {text}


@pytest.mark.parametrize(
    "text",
    [
        TAGS,
        f"{TAGS}.",
        "pony, grey body, friendship is magic, hi res",
        f"{TAGS}, love is war, the legend of zelda: breath of the wild, letter a, black and white, drinks on table",
        "a photo of ohwx woman, standing on a balcony over a city, wearing a white top and blue jeans, daylight",
        "ohwx, warrior pose in a studio, light rays through the trees, flowers in her hair, as seen on tv",
    ],
)
def test_tags_and_phrases_stay_tags(text):
    assert sentences(text) == []


@pytest.mark.parametrize(
    ("before", "prose", "behind"),
    [
        ("", "there is a woman sitting on a bench", ", outdoors, smile"),
        ("ohwx, ", "a woman sits at a desk, typing, with a mug", f", {TAGS}"),
        (f"ohwx, {TAGS}, ", "a woman sits at a desk, typing, tired.", ""),
        (f"{TAGS}\n", "a woman sits at a desk, typing, and a cat sleeps", "\nnight, rain"),
        ("a circle, blue, small, ", "A small blue circle lies on white, in a tall picture.", ""),
        ("", "ohwx sits at a desk, typing, tired.", " night, rain, fog"),
    ],
)
def test_tags_beside_prose_stay_tags(before, prose, behind):
    assert sentences(before + prose + behind) == [prose]


@pytest.mark.parametrize(
    ("prose", "gap"),
    [
        ("ohwx woman sits at a desk, typing, with a mug", ". "),
        ("The image shows a heron. Behind it stand reeds, and a", ". "),
        ("there is a woman sitting on a bench", ", "),
    ],
)
def test_a_tag_that_is_added_behind_prose_is_no_part_of_it(tagloom, tmp_path, prose, gap):
    write(tmp_path, {"a.png": IMAGE, "a.txt": prose})
    for _ in range(2):
        tagloom("edit", tmp_path, "--add_tags", "night")
    assert (tmp_path / "a.txt").read_text() == f"{prose}{gap}night"


def test_markers_are_no_text_in_any_file(tagloom, tmp_path):
    files = {
        "a.txt": "<s>m, x</s><pad><pad>",
        "b.yaml": "main_prompt: <s>m</s>\ntags: ['x<|im_end|>', '</s>']",
        "c.txt": "<s0><s1>, <sks>, <|>_<|>",
    }
    write(tmp_path, files | dict.fromkeys(["a.png", "b.png", "c.png"], IMAGE))
    shown = [record["caption"] for record in tagloom("captions", tmp_path, "--json").records]
    assert shown == ["m, x", "m, x", files["c.txt"]]


def test_no_piece_of_prose_reaches_the_metadata():
    captions = [parse_caption("ohwx, a woman sits at a desk, in Berlin, tired, and a cat sleeps")] * 5
    assert set(count_trained_tags(caption_set(captions).counted_by(), "abcde")) == {"ohwx"}


def test_the_report_takes_the_trigger_out_of_prose_in_any_letter_case():
    captions = caption_set([parse_caption("Ohwx, who is tall, waits at a tram stop.")], trigger="ohwx").counted_by()
    (probe,) = choose_probes(captions, 10).chosen
    assert probe.without_tag.pieces == ["who is tall, waits at a tram stop."]


def test_the_check_wants_a_trigger_as_a_whole_word(tagloom, tmp_path):
    texts = {"a": "ohwx, x", "b": "OHWX woman, x", "c": "A photo of ohwx at a stop.", "d": "ohwx-like, x"}
    write(tmp_path, {f"{name}.txt": text for name, text in texts.items()} | {f"{name}.png": IMAGE for name in texts})
    result = tagloom("check", tmp_path)
    assert re.findall(r"(\w)\.png.*lacks 'ohwx'", result.out + result.err) == ["d"]


@pytest.mark.parametrize("triggers", [["ohwx, wintercoat"], ["wintercoat", "ohwx"], ["ohwx", "wintercoat"]])
@pytest.mark.parametrize("flags", [[], ["--trigger", "ohwx", "--shuffle_tags"]])
def test_tag_dropout_spares_the_triggers_that_were_edited_in(tagloom, tmp_path, triggers, flags):
    write(tmp_path, {"a.png": IMAGE, "a.txt": "1girl, twintails, smile"})
    for trigger in triggers:
        assert tagloom("edit", tmp_path, "--trigger", trigger).code == 0
    records = tagloom("captions", tmp_path, "--json", "--tag_dropout", 1, *flags).records
    assert sorted(records[0]["caption"].split(", ")) == ["ohwx", "wintercoat"]


@pytest.mark.parametrize("text", ["1girl, twintails, smile", "ohwx, smile, twintails", "ohwx, tag1, tag2, tag3"])
def test_tag_dropout_spares_no_other_rare_word(text):
    assert drawn(text, tag_dropout=1) == {text.split(",")[0]}


def test_a_stored_run_keeps_its_pieces_and_its_dropout():
    stored = {"seed": 0, "revision": 2, "steps": [{"step": "tag_dropout", "tag_dropout": 1}]}
    stored = upgraded_header({"recipe": stored})["recipe"]
    captions = [Caption.from_json({"main": "ohwx", "tags": ["wintercoat", "x"]})]
    captions.append(Caption.from_json({"main": "<s>a woman sits at a desk", "tags": ["and a cat sleeps.</s>"]}))
    rewritten = json.loads(json.dumps(CaptionRecipe.from_json(stored).to_json()))
    for recipe in map(CaptionRecipe.from_json, (stored, rewritten)):
        shown = [draw.caption for draw in caption_set(captions, recipe).preview()]
        assert shown == ["ohwx", "<s>a woman sits at a desk"]
    today = CaptionRecipe.from_json(CaptionRecipe.from_settings({"tag_dropout": 1}).to_json())
    assert next(caption_set(captions, today).preview()).caption == "ohwx, wintercoat"
