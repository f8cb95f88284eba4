"""What an image's file name says about it. One that a camera, a site or a program made says nothing."""

import re

from .disk import spelling

_COUNTER = re.compile(r"(_[0-9]+)?( \([0-9]+\))?$")
# Any name that starts like this was made by a program.
_MAKERS = re.compile(
    r"(screen ?shot|screen ?cap|capture d|bildschirmfoto|whatsapp image|chatgpt image|dall.e \d|gemini_generated"
    r"|vlcsnap|pexels-|tumblr_|photo_\d{4}-|スクリーンショット|屏幕截图|微信图片|.*-unsplash$)",
    re.IGNORECASE,
)
# These say nothing alone or beside a number.
_FILLERS = re.compile(
    r"img|mg|dsc[nf]?|dsf|dcim|pxl|dji|gopr|pict?|picture|sam|wp|wa|mvimg|fb|images?|photos?|scan|untitled|unnamed|unknown"
    r"|download|received|snapchat|signal|comfyui|temp|tmp|output|grid|frame|file|sample|illust|page|copy|of|edit(ed)?"
    r"|crop(ped)?|resized|upscaled?|final|original|master|adobestock|shutterstock|istock(photo)?|gettyimages|at|[ap]m"
    r"|jpe?g|png|webp|hdr|raw|mp|v|x|p|n|o"
)
_ID = re.compile(
    r"\d{6}"  # a site's number, a seed or a time stamp
    r"|(19|20)\d\d[-_.]\d\d[-_.]\d\d"
    r"|(?<![a-z\d])(?=[a-f]*\d)(?=\d*[a-f])[a-f\d]{8,}(?![a-z\d])",  # a hash
    re.IGNORECASE,
)
_WEBUI_OUTPUT = re.compile(r"\d{5}-\d+-(?=\D)")  # a counter and a seed, before the start of the prompt


def words_of(stem: str) -> str | None:
    """The caption that this name gives, if any."""
    name = _COUNTER.sub("", spelling(stem))
    if prefix := _WEBUI_OUTPUT.match(name):
        return name[prefix.end() :]
    return None if _is_made_by_a_program(name) else name


def _is_made_by_a_program(name: str) -> bool:
    if _MAKERS.match(name):
        return True
    if len(name) == 1 and name.isalpha():
        return False
    if all(_FILLERS.fullmatch(word) for word in re.findall(r"[^\W\d_]+", _ID.sub(" ", name).lower())):
        return True
    if re.search(r"[\s,，]", name):  # someone typed it
        return False
    return bool(_ID.search(name)) or _looks_random(name)


def _looks_random(name: str) -> bool:
    """Letter case and digits change every few characters. A trigger such as k4t3lyn is shorter than such ids."""
    runs = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", name)
    changes = len(runs) - len(re.findall(r"[A-Za-z\d]+", name))
    length = sum(map(len, runs))
    has_both_cases = name not in (name.lower(), name.upper())
    least_length = 7 if has_both_cases else 12
    return changes >= 4 and least_length <= length < 2.6 * len(runs)
