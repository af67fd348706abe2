"""Find what a translation must not change, and hide it behind marker characters.

A hidden span keeps its length: one private-use character that names it, and then filler. So lines
keep their widths, and the code that finds paragraphs and sentences needs to know no markup.
"""

import html
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from enum import Enum, auto
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

import regex

from jaxbart.errors import JaxbartError

FILLER = "\ufdd0"
MARKER = "[\U000f0000-\U0010ffff]\ufdd0*"  # A regular expression for one hidden span.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
LETTER = rf"[^\W{UNSPACED}]"  # Of a script that has spaces between its words.
_MARKER, _OPENS_PARAGRAPH = regex.compile(MARKER), regex.compile(r"(?i)<(p|li)\b")
_FIRST_MARKER, _MOST_MARKERS, _DEEPEST_NESTING = 0xF0000, 0x20000, 100


class Role(Enum):
    BREAK = auto()  # No sentence runs across it: a block of code, `<p>`, a table's `|`.
    WORD = auto()  # It has a word's place in its sentence: a placeholder, an address, a name.
    SYMBOL = auto()  # It may cling to a word, or stand beside a sentence: an emoji, a footnote.
    ESCAPE = auto()  # It spells a character that the translation need not have: `&#39;`.
    OPENING = auto()
    CLOSING = auto()


class Span(NamedTuple):
    text: str
    role: Role
    reading: str = ""  # What the model should read in its place, if that is known.
    translation: str = ""  # What takes its place in the end, if it is a term of a glossary.

    @property
    def written(self) -> str:
        return self.translation or self.text


class Masked:
    """A text, with `spans` for the markers in it."""

    def __init__(self, text: str) -> None:
        self.text = self._original = text
        self.spans: dict[str, Span] = {}
        self._markers: dict[Span, str] = {}
        self._has_markup = self.is_html = False
        self.hide(_OUR_CHARACTERS, Role.SYMBOL)

    def hide(self, pattern: regex.Pattern, role: Role | Callable[[str], Span | None]) -> None:
        """Hide each match, in that role or as the span that a function makes of its text."""
        found = (
            (x.start(), self._original[x.start() : x.end()]) for x in pattern.finditer(self.text)
        )
        spans = ((at, Span(x, role) if isinstance(role, Role) else role(x)) for at, x in found)
        self.hide_at([(start, span) for start, span in spans if span])

    def hide_at(self, spans: list[tuple[int, Span]]) -> None:
        """Hide spans that do not overlap, each at its offset."""
        pieces, end = [], 0
        for start, span in sorted(spans, key=lambda pair: pair[0]):
            hidden = self._marker(span).ljust(len(span.text), FILLER)
            for gap in _LINE_GAP.finditer(span.text) if span.translation else ():
                hidden = hidden[: gap.start()] + gap[0] + hidden[gap.end() :]  # Lines stay lines.
            pieces += [self.text[end:start], hidden]
            end = start + len(span.text)
        self.text = "".join([*pieces, self.text[end:]])

    def span_at(self, offsets: tuple[int, int], role: Role) -> tuple[int, Span]:
        return offsets[0], Span(self._original[slice(*offsets)], role)

    def between_breaks(self) -> Iterator[tuple[str, bool, str]]:
        """The masked text in pieces: each, whether HTML's blocks enclose it, and the next break."""
        start, before = 0, ""
        for match in _MARKER.finditer(self.text):
            if (span := self.spans[match[0][0]]).role is Role.BREAK:
                yield self.text[start : match.start()], before[:1] == span.text[0] == "<", match[0]
                start, before = match.end(), span.text
        yield self.text[start:], bool(_OPENS_PARAGRAPH.match(before)), ""

    def reveal(self, text: str) -> str:
        """A text that has our markers, with the spans as a translation is to have them."""
        if self._has_markup:  # A browser would hide the mark of a character that the model lacks.
            text = text.replace("<unk>", "&lt;unk&gt;")
        return self._replace_markers(text, lambda span: span.written)

    def original(self, text: str) -> str:
        """A text that has our markers, with the spans as the source had them."""
        return self._replace_markers(text, lambda span: span.text)

    def as_prose(self, text: str) -> str:
        """A text of the same length, whose sentences end where they would without the markup."""
        like = {Role.OPENING: "(", Role.CLOSING: ")", Role.SYMBOL: ")"}
        return _MARKER.sub(lambda x: like.get(self.spans[x[0][0]].role, "0") * len(x[0]), text)

    def roughly_read(self, text: str) -> str:
        """A text that has our markers, about as long as it will be when a model reads it."""
        tags = (Role.OPENING, Role.CLOSING)
        return self._replace_markers(text, lambda x: x.reading or "[99]" * (x.role not in tags))

    def _replace_markers(self, text: str, show: Callable[[Span], str]) -> str:
        if not self.spans:
            return text
        return _ANY_MARKER.sub(lambda x: show(self.spans[x[0]]) if x[0] in self.spans else "", text)

    def _marker(self, span: Span) -> str:
        if span not in self._markers:
            if len(self.spans) == _MOST_MARKERS:
                raise JaxbartError(
                    f"it has over {_MOST_MARKERS:,} different tags, names and other spans to keep; "
                    "split it, or read it with --lines."
                )
            marker = self._markers[span] = chr(_FIRST_MARKER + len(self.spans))
            self.spans[marker] = span
            self._has_markup |= span.role is Role.OPENING or span.text.startswith("</")
        return self._markers[span]


def hide_markup(masked: Masked) -> None:
    """Hide the syntax of Markdown and HTML, code, placeholders and addresses.

    >>> masked = Masked("Press <b>Save</b>, {name}.")
    >>> hide_markup(masked)
    >>> [(span.text, span.role.name) for span in masked.spans.values()]
    [('<b>', 'OPENING'), ('</b>', 'CLOSING'), ('{name}', 'WORD')]
    """
    if _MAY_HAVE_BLOCKS.search(masked.text):
        _hide_markdown_blocks(masked)
    masked.hide(_WEBVTT if masked.text.startswith("WEBVTT") else _DIRECTIVE, Role.BREAK)
    opening = _BILINGUAL_XML.search(masked.text, 0, 1000)
    _hide_code_and_tags(masked)
    if found := opening or _OTHER_FORMATS.search(masked.text):
        raise JaxbartError(
            f"it has the syntax of {found.lastgroup.replace('_', ' ')}, which a translation would "
            "break; take its texts out, or translate it all with --no-protect (protect=False)."
        )
    masked.hide(_SYMBOL, Role.SYMBOL)
    for _ in range(2):  # An image may be inside a link.
        _hide_pairs(masked, _LINK)
    masked.hide(_VERBATIM, Role.WORD)
    masked.hide(_SEPARATOR, Role.BREAK)
    masked.hide(_ESCAPE, _unescaped)
    for _ in range(2):  # Bold may be inside italics.
        _hide_pairs(masked, _EMPHASIS)
    masked.is_html |= any(span.text[0] == "&" for span in masked.spans.values())
    roles = (masked.spans[x[0]].role for x in _MARKER.findall(masked.text))
    depths = accumulate((x is Role.OPENING) - (x is Role.CLOSING) for x in roles)
    if max(depths, default=0) > _DEEPEST_NESTING:
        raise JaxbartError(f"its inline tags are nested over {_DEEPEST_NESTING} deep; remove some.")


def depends_on_order(span: Span) -> bool:
    """Whether it is a placeholder that takes the next argument, as `%s` and `{}` do."""
    return bool(_POSITIONAL.search(span.text))


def _hide_markdown_blocks(masked: Masked) -> None:
    from markdown_it import MarkdownIt  # Late, since most texts are plain.

    masked.hide(_FRONT_MATTER, Role.BREAK)
    text, found = masked.text, dict[str, dict[str, dict[str, list[int]]]]()
    tokens = MarkdownIt("commonmark").enable("table").disable("inline").parse(text, found)
    starts = [0, *accumulate(map(len, _LINE.findall(text)))]
    is_markdown = bool(_SIGN_OF_MARKDOWN.search(text))
    # A footnote's definition looks like that of a link, but has text to translate.
    links = {label: x for label, x in found.get("references", {}).items() if label[0] != "^"}
    blocks = [
        *((x.type, x.map) for x in tokens if x.map),
        *(("link", x["map"]) for x in links.values()),
    ]
    spans = []
    for kind, (first, last) in blocks:
        start, end = starts[first], starts[last]
        if kind in ("fence", "link") or (
            kind == "code_block" and _is_code(text[start:end], is_markdown)
        ):
            spans.append(masked.span_at((start, end), Role.BREAK))
        elif kind == "table_open":
            bars = _BAR.finditer(text, start, end)
            spans += [masked.span_at(bar.span(), Role.BREAK) for bar in bars]
    masked.hide_at(spans)

    def link_by_its_text(text: str) -> Span | None:
        label = " ".join(text.strip("[]").upper().split())
        return Span(text, Role.WORD) if label in links else None

    masked.hide(_LONE_BRACKETS, link_by_its_text)


def _is_code(indented: str, is_markdown: bool) -> bool:
    """Plain text and HTML are indented too."""
    return indented.lstrip()[:1] != "<" and (is_markdown or bool(_SIGN_OF_CODE.search(indented)))


def _hide_code_and_tags(masked: Masked) -> None:
    """In one scan, since whichever begins first contains the other."""
    spans, unclosed = list[tuple[int, Span]](), defaultdict[str, list[int]](list)
    for match in _CODE_OR_TAG.finditer(masked.text):
        (start, end), tag, name = match.span(), match["tag"], (match["name"] or "").lower()
        role = Role.BREAK if match["block"] or name in _BLOCK_TAGS else Role.WORD
        # A tag without its partner, such as <img> or <your-name>, stays a word.
        if tag and tag[1] != "/":
            unclosed[name] += [start] * (tag[-2] != "/")
        elif tag and unclosed[name]:
            partner = bisect_left(spans, opened := unclosed[name].pop(), key=itemgetter(0))
            is_there = partner < len(spans) and spans[partner][0] == opened
            if is_there and _NOT_TO_TRANSLATE.search(spans[partner][1].text):
                del spans[partner:]
                start, role = opened, role if role is Role.BREAK else Role.WORD
            elif is_there and role is not Role.BREAK:
                spans[partner] = opened, spans[partner][1]._replace(role=Role.OPENING)
                role = Role.CLOSING
        masked.is_html |= role is Role.BREAK or (bool(name) and tag != f"<{match['name']}>")
        spans.append(masked.span_at((start, end), Role.SYMBOL if match["comment"] else role))
    masked.hide_at(spans)


def _hide_pairs(masked: Masked, pattern: regex.Pattern) -> None:
    roles = {"opening": Role.OPENING, "closing": Role.CLOSING}
    matches = pattern.finditer(masked.text)
    masked.hide_at([masked.span_at(x.span(end), roles[end]) for x in matches for end in roles])


def _unescaped(text: str) -> Span | None:
    reading = text[1] if text[0] == "\\" else html.unescape(text)
    if reading.isspace():
        return Span(text, Role.SYMBOL, " ")
    is_spelling = reading.isalpha() or regex.fullmatch(r"""['"\p{Pi}\p{Pf}\p{Cf}]""", reading)
    return (
        Span(text, Role.ESCAPE if is_spelling else Role.WORD, reading) if reading != text else None
    )


def _braces(depth: int) -> str:
    inner = f"| {_braces(depth - 1)}" if depth > 1 else ""
    return rf"\{{ (?: [^{{}}\n]{{1,300}}+ {inner} ){{0,20}}+ \}}"


def _pattern(source: str) -> regex.Pattern:
    return regex.compile(source, regex.VERBOSE | regex.MULTILINE)


# Each repetition below is bounded, possessive or stopped by the next opening, so time is linear.
_OUR_CHARACTERS = regex.compile("[\U000f0000-\U0010ffff\ufdd0]+")
_ANY_MARKER = regex.compile("[\U000f0000-\U0010ffff\ufdd0]")
_LINE = regex.compile(r"[^\r\n]*+(?:\r\n?|\n|\Z)")
_MAY_HAVE_BLOCKS = _pattern(r"``` | ~~~ | ^(?:[ ]{4}|\t) | \| | \]: | \A(?:---|\+\+\+)")
_FRONT_MATTER = _pattern(r"\A(---|\+\+\+) \r?\n (?=[\w-]+[ ]*[:=]) (?s:.*?) ^\1 \r?$")
_SIGN_OF_MARKDOWN = _pattern(r"^\#{1,6}[ ] | ` | \]\(")
_SIGN_OF_CODE = _pattern(r"\w\( | [=\\] | \{\r?$ | [ ]--?[a-z] | \A\s*(?:[$>\#]|[a-z][^.,]*\Z)")
_BAR = _pattern(r"(?<!\\)\|")
_LONE_BRACKETS = _pattern(r"(?<![\]\w]) \[[^\[\]]{1,200}\] (?:\[\] | (?![(\[]))")

_LINE_GAP = regex.compile(r"\r?\n[ \t]*")
# Formats whose keywords or keys would be translated. Each group's name is that of its format.
_OTHER_FORMATS = _pattern(
    r"""(?P<a_gettext_catalogue> ^msgid[ ]+" ) | (?P<Apple_strings> ^"[^"\n]+"[ ]?=[ ]?".*";\r?$ )
    | (?P<ASS_subtitles> ^\[Script[ ]Info\] | ^Dialogue:[ ][^,\n]*,\d+:\d\d:\d\d )
    | (?P<LaTeX> ^\\(?:documentclass|chapter|(?:sub)*section)[*\[{] )
    | (?P<an_indented_admonition> ^(?:!!!|\?\?\?\+?)[ ][a-z-]+ (?:[ ]".*")? \r?$ )
    | (?P<JSON> \A\s*+\[?\s*+\{\s*+"[^"\n]*+"\s*+: ) | (?P<reStructuredText> ^\.\.[ ][\w-]+:: )
    | (?P<YAML> \A(?:---\s++)?[a-z][\w-]*+:\r?\n[ ]++[\w-]++:\s )
    | (?P<keys_and_values> (?:^[a-z][\w.-]++[ ]?=[ ]?[\p{Lu}"].*+\n?){2} )"""
)
_BILINGUAL_XML = _pattern(r"(?P<XLIFF_or_TMX> <(?:xliff|tmx)[\s>] )")
_DIRECTIVE = _pattern(r"^[ ]*+:::.*")
_WEBVTT = _pattern(r"(?:\A|(?<=\n\r?\n)(?=NOTE|STYLE|REGION))(?:\S.*+\n?)++|^(?:\S.*+\n)?.*-->.*")
_NOT_TO_TRANSLATE = _pattern(r"""(?i) \btranslate=["']?no\b | \bnotranslate\b""")
_BLOCKS = """address article aside blockquote body br button caption center col colgroup dd details
dialog div dl dt fieldset figcaption figure footer form h1 h2 h3 h4 h5 h6 head header hr html iframe
label legend li link main menu meta nav noscript ol optgroup option p section select summary table
tbody td tfoot th thead title tr ul"""
_BLOCK_TAGS = frozenset(_BLOCKS.split())
_ATTRIBUTES = (
    r"""(?: \s++ [^\s"'<>=/]++ (?: \s*+=\s*+ (?:"[^"]*+"|'[^']*+'|[^\s"'<>]++) )?+ )*+ \s*+"""
)
_CONTENT = r"(?s: (?!<\g<name>[\s>]) . )*? </\g<name>\s*>"
_CODE_OR_TAG = _pattern(
    rf"""(?i)
    (?<![`\\]) (?P<ticks>`++) (?s: (?!\n\s*\n) . ){{1,1000}}? (?<!`) \g<ticks> (?!`)
    | (?P<comment> <!-- (?s: (?!<!--) . )*? --> )
    | (?P<block>
        <(?P<name>script|style|pre|textarea|svg) {_ATTRIBUTES} > {_CONTENT}
        | <!doctype[^<>]*+> | <\?xml[^<>]*+> | <!\[cdata\[ | \]\]> )
    | <(?P<name>code|kbd|samp|var|tt|math) {_ATTRIBUTES} > {_CONTENT}
    | <([%?]) (?s:.{{1,1000}}?) [%?]>
    | <[^\s<>@:]++[@:][^\s<>]*?[./][^\s<>]++>
    | (?P<tag> </?(?P<name>\w[\w:.-]*+) {_ATTRIBUTES} /?> )
    """
)
_SYMBOL = _pattern(  # A footnote, an emoji's name, and a subtitle's style or time.
    r"""\[\^[\w-]++\]:? | (?<![\w:]):[a-z][a-z\d_+-]++:(?![\w:])
    | \{\\[^{}\n]++\} | <[\d:]++\.\d++>"""
)
_LINK = _pattern(
    r"""(?<![\w\\]) (?P<opening>!?\[) [^\[\]]{0,500}+
    (?P<closing> \] (?: \((?:[^()\n]|\([^()\n]*+\))*+\) | \[[^\[\]\n]++\] ) )"""
)
_EMPHASIS = _pattern(
    rf"""(?<!{LETTER}|[*~]) (?P<opening>\*{{1,3}}+|_{{1,3}}+|~~) (?=\S)
    (?s: (?!\n\s*\n) . ){{1,500}}?
    (?<=[^\s*_]) (?P<closing>\g<opening>) (?![^\W_{UNSPACED}])"""
)
_PRINTF = r"[-+#0]*+ (?:\d++|\*)? (?:\.(?:\d++|\*))? (?:hh?|ll?|z)? [sdifuxXoeEgGcrpqv@]"
_POSITIONAL = _pattern(rf"(?<!%)%{_PRINTF} | \{{(?:[:!][^{{}}]*)?\}}")
_PATH_PART = r"[\w~+@-]++ (?:\.[\w-]++)*+"
_VERBATIM = _pattern(
    rf"""(?a)
    # Addresses, without the punctuation that follows them.
    (?<![\w.+-]) (?: [a-zA-Z][\w+]{{1,15}}:// | www\. | mailto: )
        (?u: [^\s<>"()\p{{Co}}\p{{Cn}}\u3000-\u303f\uff00-\uff65] | \([^\s()]*+\) )+
        (?<![.,;:!?'*_\]])
    | (?<![\w.+-]) [\w.+-]++ @ [\w-]++ (?:\.[\w-]++)++
    | (?<![\w.]) \d{{1,3}} (?:\.\d{{1,3}}){{3}} (?::\d++)?
    # Placeholders.
    | [$%\#]? {_braces(depth=4)}
    | %% | (?<!\d) % (?: [A-Za-z_]\w++% | (?:\d++\$|\([\w.]++\)|<\w++>)? {_PRINTF} | \d++ )
    | \$\$ (?s:[^$]{{1,1000}}+) \$\$
    | \$(?=[^\s$\d]) [^$\n]{{0,200}}? [\\^=] [^$\n]{{0,200}}+ (?<=\S)\$
    | \$ (?: [A-Za-z_]\w*+\$? | \([\w.]++\) )
    | (?<![\w:@\#&/]) [:@\#][A-Za-z_]\w++
    # Paths, the names of files and hosts, and other code.
    | (?<![\w/\\]) (?: [A-Za-z]: | \\ ) (?: \\{_PATH_PART} )++ \\?
    | (?<![\w/.~<]) (?: ~ | \.\.? )? (?: /\.?{_PATH_PART} )++ /?
    | (?<![\w/.-]) (?: \.?[\w-]++/ )*+ [\w-]{{2,}}+ (?: \.[a-z][a-z\d_]++ )++
        (?: /{_PATH_PART} )*+ (?:\(\))?
    | \b[A-Za-z][A-Za-z\d]*+ (?: (?:_++[A-Za-z\d]++)++ (?:\(\))? | \(\) | (?:\[\w*+\])++ )
    | \b__(?:init|main|name|all|file)__ (?:\.py)?
    | (?<![\w-]) --[a-z][\w-]++ (?:=[\w/-]++)?
    """
)
_SEPARATOR = _pattern(
    r"\\[nrt] | (?<=\S)[ ]*+\t++ | \[![A-Z]++\] | (?<=^[\s>]{0,40}[-*+][ ])\[[ xX]\] | \\(?=\r?$)"
)
_ESCAPE = _pattern(r"&\#?\w{1,32}; | \\[\\`*_{}\[\]()\#+.!|<>\"'-]")
