"""Every draw after an edit is the draw before with just that edit, whether it is written to files or a tag rule."""

import random

import pytest
from kit import caption_set, write

from tagloom.engine.captions.caption import parse_caption
from tagloom.engine.captions.recipe import CaptionRecipe
from tagloom.engine.dataset.editing.bulk import TagEdit, plan_edit
from tagloom.engine.dataset.formats.reading import read_dataset
from tagloom.engine.settings import DatasetSettings

# Each encoding with a tag beyond ASCII, and the setting that reads it.
ENCODINGS = {
    "utf-8": ("猫", "cp1252"),
    "utf-8-sig": ("café", "cp1252"),
    "utf-16": ("猫", "cp1252"),
    "cp1252": ("café", "cp1252"),
    "gbk": ("长发", "gbk"),
    "shift_jis": ("ポニー", "shift_jis"),  # one of its bytes is a bar
}
MAINS = ["woman", "ohwx", "ohwx woman", "{ohwx man|man}", "{man|woman}"]


def once(tags):
    return list(dict.fromkeys(tags))


def renaming(old, new):
    return lambda tags: once(new if tag == old else tag for tag in tags)


def with_trigger(tags):
    return tags if "ohwx" in tags[0].split() else ["ohwx", *tags]


# The test's own account of each edit, for the tags of one draw.
EDITS = {
    "rename": ({"rename_tags": "hat -> 帽子"}, renaming("hat", "帽子")),
    "rename the main prompt": ({"rename_tags": "ohwx -> zib"}, renaming("ohwx", "zib")),
    "rename to a twin": ({"rename_tags": "hat -> fog"}, renaming("hat", "fog")),
    "rename to a choice": ({"rename_tags": "fog -> hat"}, renaming("fog", "hat")),
    "star": ({"rename_tags": "blu * -> blue *"}, lambda tags: [tag.replace("blu ", "blue ") for tag in tags]),
    "remove": ({"remove_tags": "hat, red *"}, lambda tags: [t for t in tags if t != "hat" and t[:4] != "red "]),
    "add": ({"add_tags": "hat, «éé»"}, lambda tags: once([*tags, "hat", "«éé»"])),
    "trigger": ({"trigger": "ohwx"}, with_trigger),
}


def random_line(chance, letters):
    """No tag is in it twice. A wildcard always has a choice that no edit empties, so that their number stays."""
    tags = ["hat", "blu eyes", "red coat", "16:9", "a \\(b\\)", letters]
    chance.shuffle(tags)
    pieces = [
        "fog",
        tags.pop(),
        "{" + f"{tags.pop()}, {tags.pop()}|cup|" + "}",
        "{{" + f"{tags.pop()}|mug" + "}|" + f"{tags.pop()}|pot" + "}",
        "{blu|red|tan} hair",
    ]
    return chance.choice([", ", ","]).join([chance.choice(MAINS), *chance.sample(pieces, chance.randint(1, 5))])


def drawn_tags(dataset, **settings):
    captions = caption_set([example.caption for example in dataset.examples], multiply=8, wildcards=True, **settings)
    return [draw.caption.split(", ") for draw in captions.preview()]


@pytest.mark.windows
@pytest.mark.parametrize("name", EDITS)
def test_each_draw_changes_by_the_edit_alone(tmp_path, name):
    values, edited = EDITS[name]
    for encoding, (letters, setting) in ENCODINGS.items():
        chance = random.Random(f"{name} {encoding}")
        folder = tmp_path / encoding
        for number in range(8):
            line_end = chance.choice(["\n", "\r\n", "\r", "\n\n"])
            text = line_end.join(random_line(chance, letters) for _ in range(chance.randint(1, 3)))
            write(folder, {f"{number}.png": b"", f"{number}.txt": {"text": text, "encoding": encoding}})
        before = read_dataset(DatasetSettings(folder, setting))
        plan_edit(before, range(8), TagEdit(**values)).apply()
        after = read_dataset(DatasetSettings(folder, setting))
        assert not before.errors + after.errors
        for old, new in zip(drawn_tags(before, one_line=True), drawn_tags(after, one_line=True), strict=True):
            # A tag that a wildcard may draw too moves out of it.
            same = sorted if name in ("add", "rename to a twin", "rename to a choice") else list
            assert same(new) == same(edited(old))
        if name not in ("trigger", "rename to a choice", "rename to a twin", "add"):
            for old, new in zip(drawn_tags(before), drawn_tags(after), strict=True):
                assert once(new) == once(edited(old))


def test_joined_lines_get_the_trigger_and_an_added_tag_once(tagloom, tmp_path):
    write(tmp_path, {"a.png": b"", "a.txt": "1girl, smile, smile\nhat\n"})
    tagloom("edit", tmp_path, "--trigger", "ohwx", "--add_tags", "fog")
    assert tagloom("captions", tmp_path, "--json").records[0]["caption"] == "ohwx, 1girl, smile, smile, fog, hat"


@pytest.mark.parametrize(
    ("text", "rules", "today", "earlier"),
    [
        ("m, blu hair, blu eyes", {"rename_tags": "blu * -> blue *"}, "m, blue hair, blue eyes", "m, blue *"),
        ("a photo of ohwx, x", {"trigger": "ohwx"}, "a photo of ohwx, x", "ohwx, a photo of ohwx, x"),
        ("x. Here t waits at a stop.", {"trigger": "t"}, "x. Here t waits at a stop.", "t, x. Here t waits at a stop."),
        ("t woman, x, coat", {"trigger": "t, coat"}, "coat, t woman, x", "t, coat, t woman, x"),
    ],
)
def test_tag_rules_follow_the_editor_but_a_stored_run_goes_on_as_it_began(text, rules, today, earlier):
    def drawn(recipe):
        stored_again = CaptionRecipe.from_json(recipe.to_json())
        return next(caption_set([parse_caption(text)], stored_again).preview()).caption

    recipe = CaptionRecipe.from_settings(rules)
    assert drawn(recipe) == today
    for revision in (1, 2):
        assert drawn(CaptionRecipe.from_json(recipe.to_json() | {"revision": revision})) == earlier
