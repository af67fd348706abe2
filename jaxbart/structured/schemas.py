"""A JSON Schema as a regular expression, all of whose matches are valid.

It need not match everything that is valid: properties come in their declared order, and a space may
follow only a comma or a colon. A keyword that it does not enforce is refused. outlines-core has
such a translation too, but that one ignores keywords, and lets some invalid texts through.
"""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple
from urllib.parse import unquote

from jaxbart.errors import JaxbartError, is_integer, is_list_of, is_number, require, require_choice
from jaxbart.structured.formats import FORMATS
from jaxbart.structured.numbers import Limit, numbers_between
from jaxbart.structured.patterns import JSON_CHARACTER, any_of, literal, repeated, translate

MOST_PARTS, LONGEST_EXPRESSION, DEEPEST = 10_000, 2**20, 64
NESTING = 3  # How deep values of no given schema go, and how often a `$ref` is within itself.
_COMMA, _COLON = ", ?", ": ?"
_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {*_LOWER, *_UPPER},
    "integer": {*_LOWER, *_UPPER},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
    "boolean": set(),
    "null": set(),
}
_OF_TYPES = {"type", *itertools.chain(*_KEYWORDS.values())}
_ALONE = ("$ref", "anyOf", "oneOf", "allOf", "enum", "const")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "discriminator"}
_ANNOTATIONS |= {"readOnly", "writeOnly", "$schema", "$comment", "$defs", "definitions"}
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}

Schema = Mapping[str, Any]
Expression = str | None  # None if no value can be written.


def schema_expression(given: Any) -> str:
    """For a schema, or for a pydantic model's."""
    schema = given.model_json_schema() if hasattr(given, "model_json_schema") else given
    require(isinstance(schema, Mapping), "json_schema", given, "a dictionary or a pydantic model")
    root = {name: value for name, value in schema.items() if name != "$id"}
    if (expression := _Translator(root).value(root, _Path())) is None:
        raise JaxbartError(
            "No value fits json_schema, since its limits contradict each other or it requires "
            "itself; correct it."
        )
    return expression


class _Path(NamedTuple):
    """Where in the schema the translation is."""

    keys: tuple[Any, ...] = ()
    references: tuple[str, ...] = ()
    free_levels: int = 0  # Arrays and objects around it that have no schema for their values.

    def into(self, *keys: Any) -> "_Path":
        return self._replace(keys=(*self.keys, *keys))

    def __str__(self) -> str:
        return "json_schema" + "".join(f"[{key!r:.40}]" for key in self.keys)


class _Translator:
    def __init__(self, root: Schema) -> None:
        self._root, self._parts, self._characters = root, 0, 0

    def value(self, schema: Any, path: _Path) -> Expression:
        self._parts += 1
        if self._parts > MOST_PARTS or len(path.keys) > DEEPEST:
            raise _too_large(f"over {MOST_PARTS:,} parts or {DEEPEST} levels")
        require(isinstance(schema, Mapping | bool), str(path), schema, "a schema")
        if schema is False:
            return None
        rules = {} if schema is True else {x: schema[x] for x in schema if x not in _ANNOTATIONS}
        expression = self._any_value(rules, path)
        self._characters += len(expression or "")
        if len(expression or "") > LONGEST_EXPRESSION or self._characters > 16 * LONGEST_EXPRESSION:
            raise _too_large("too many ways to be written")
        return expression

    def _any_value(self, rules: Schema, path: _Path) -> Expression:
        main = next((keyword for keyword in _ALONE if keyword in rules), None)
        allowed = {main, "type"} if main in ("enum", "const") else {main} if main else _OF_TYPES
        for keyword in sorted(rules.keys() - allowed, key=str):
            beside = f" beside {main}" if keyword in (*_ALONE, *_OF_TYPES) else ""
            raise JaxbartError(
                f"{path} has {keyword!r:.40}{beside}, which jaxbart does not enforce; remove it, "
                "and check the output for it yourself."
            )
        if main == "$ref":
            if path.references.count(reference := rules[main]) >= NESTING:
                return None
            inner = path.into(main)._replace(references=(*path.references, reference))
            return self.value(self._referred_to(reference, path), inner)
        if main in ("enum", "const"):
            return _constants(rules, path)
        if main:
            return self._alternatives(main, _list(rules, main, path), path)
        return _either(self._typed(kind, rules, path) for kind in _types(rules, path))

    def _referred_to(self, reference: Any, path: _Path) -> Any:
        name, expected = str(path.into("$ref")), 'a place in this schema, such as "#/$defs/Name"'
        is_local = isinstance(reference, str) and reference.split("/")[0] == "#"
        require(is_local, name, reference, expected)
        found: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            require(isinstance(found, Mapping) and key in found, name, reference, expected)
            found = found[key]
        return found

    def _alternatives(self, keyword: str, schemas: list[Any], path: _Path) -> Expression:
        found = [self.value(x, path.into(keyword, index)) for index, x in enumerate(schemas)]
        if keyword == "allOf" and len(schemas) > 1:
            raise JaxbartError(f"{path} has an allOf of several schemas; merge them into one.")
        if keyword == "oneOf" and not self._are_distinct(schemas, path):
            raise JaxbartError(
                f"{path} has a oneOf whose schemas may overlap; use anyOf, or give them different "
                "types, or a required property with a different const in each."
            )
        return _either(found)

    def _are_distinct(self, schemas: list[Any], path: _Path) -> bool:
        """Whether they plainly have no value in common."""
        plain = [self._referred_to(x["$ref"], path) if "$ref" in _rules(x) else x for x in schemas]
        kinds: list[Any] = [_rules(x).get("type") for x in plain]
        if not is_list_of(kinds, lambda kind: isinstance(kind, str)):
            return len(plain) == 1
        objects = [x for x, kind in zip(plain, kinds, strict=True) if kind == "object"]
        others = [kind.replace("integer", "number") for kind in kinds if kind != "object"]
        tags = [dict(_text_constants(x)) for x in objects]
        return len(set(others)) == len(others) and (
            len(objects) < 2
            or any(len({x.get(name) for x in tags} - {None}) == len(tags) for name in tags[0])
        )

    def _typed(self, kind: str, rules: Schema, path: _Path) -> Expression:
        match kind:
            case "string":
                return _string(rules, path)
            case "integer" | "number":
                lower, upper = (_limits(rules, names, path) for names in (_LOWER, _UPPER))
                return _either(numbers_between(lower, upper, whole=kind == "integer"))
            case "array":
                return self._array(rules, path)
            case "object":
                return self._object(rules, path)
        return "(?:true|false)" if kind == "boolean" else "null"

    def _member(self, rules: Schema, keyword: str, path: _Path) -> Expression:
        """An array's item or an object's value, which may have no schema."""
        if (schema := rules.get(keyword, True)) in (True, {}):
            path = path._replace(free_levels=path.free_levels + 1)
        return self.value(schema, path.into(keyword))

    def _array(self, rules: Schema, path: _Path) -> Expression:
        least, most = _counts(rules, "minItems", "maxItems", path)
        schemas = _list(rules, "prefixItems", path) if "prefixItems" in rules else []
        first = [self.value(x, path.into("prefixItems", i)) for i, x in enumerate(schemas)][:most]
        has_rest = not schemas or "items" in rules or least > len(first)
        item = self._member(rules, "items", path) if has_rest else None
        most = len(first) if item is None else most
        if None in first or (most is not None and least > most):
            return None
        if most == 0:
            return r"\[\]"
        written = len(first) or 1
        others = max(least - written, 0), most and most - written
        if first:
            items = _COMMA.join(map(str, first)) + repeated(f"{_COMMA}{item or ''}", *others)
        else:
            items = _listed(str(item), *others)
        return rf"\[(?:{items}){'' if least else '?'}\]"

    def _object(self, rules: Schema, path: _Path) -> Expression:
        properties, required = rules.get("properties", {}), rules.get("required", [])
        are_named = isinstance(properties, Mapping) and all(isinstance(x, str) for x in properties)
        require(are_named, str(path.into("properties")), properties, "a schema for each name")
        are_known = is_list_of(required, lambda x: isinstance(x, str) and x in properties)
        require(are_known, str(path.into("required")), required, "a list of its properties")
        if not properties:
            value = self._member(rules, "additionalProperties", path)
            pair = f'"{JSON_CHARACTER}*"{_COLON}{value}'
            return rf"\{{(?:{_listed(pair, 0, None)})?\}}" if value else r"\{\}"
        # `some` matches the lists so far that are not empty.
        some, may_be_empty, needed = "", True, set(required)
        for name, schema in properties.items():
            if (value := self.value(schema, path.into("properties", name))) is None:
                if name in needed:
                    return None
                continue
            pair = literal(json.dumps(name, ensure_ascii=False)) + _COLON + value
            following = f"{some}(?:{_COMMA}{pair}){'' if name in needed else '?'}"
            some = pair if not some else any_of([following, pair]) if may_be_empty else following
            may_be_empty &= name not in needed
            if len(some) > LONGEST_EXPRESSION:
                raise _too_large("too many ways to be written")
        return rf"\{{(?:{some}){'?' * may_be_empty}\}}"


def _too_large(fault: str) -> JaxbartError:
    return JaxbartError(f"json_schema has {fault}, with its references expanded; make it simpler.")


def _listed(item: str, fewest_others: int, most_others: int | None) -> str:
    """With the lone item last, both copies are read at once, and so share their states."""
    return repeated(item + _COMMA, fewest_others, most_others) + item


def _either(expressions: Iterable[Expression]) -> Expression:
    possible = [expression for expression in expressions if expression is not None]
    return any_of(possible) if possible else None


def _rules(schema: Any) -> Schema:
    return schema if isinstance(schema, Mapping) else {}


def _list(rules: Schema, keyword: str, path: _Path) -> list[Any]:
    values = rules[keyword]
    holds = isinstance(values, list | tuple) and len(values) > 0
    require(holds, str(path.into(keyword)), values, "a list that is not empty")
    return list(values)


def _types(rules: Schema, path: _Path) -> list[str]:
    """With none given, those that the keywords are for, or else all."""
    if "type" not in rules:
        hinted = [kind for kind, keywords in _KEYWORDS.items() if keywords & rules.keys()]
        too_deep = ("array", "object") if path.free_levels >= NESTING else ()
        return hinted or [kind for kind in _KEYWORDS if kind not in too_deep]
    kinds = [rules["type"]] if isinstance(rules["type"], str) else _list(rules, "type", path)
    for kind in kinds:
        require_choice(str(path.into("type")), kind, _KEYWORDS)
    return list(dict.fromkeys(kinds))


def _constants(rules: Schema, path: _Path) -> Expression:
    values = [rules["const"]] if "const" in rules else _list(rules, "enum", path)
    try:
        texts = [json.dumps(value, ensure_ascii=False, allow_nan=False) for value in values]
    except (TypeError, ValueError, RecursionError) as error:
        raise JaxbartError(f"{path} has a value that is not JSON ({error}); correct it.") from None
    kinds = set(_types(rules, path) if "type" in rules else _KEYWORDS)
    return _either(literal(text) for text in texts if kinds & _types_of(json.loads(text)))


def _types_of(value: Any) -> set[str]:
    kind = "null" if value is None else _TYPE_NAMES.get(type(value), "object")
    is_whole = kind == "integer" or (kind == "number" and value.is_integer())
    return {"number", "integer"} if is_whole else {kind}


def _text_constants(schema: Schema) -> Iterator[tuple[str, str]]:
    """The required properties that can have only one text, with that text."""
    for name in schema.get("required", ()):
        rules = _rules(schema["properties"][name])
        values = [rules["const"]] if "const" in rules else rules.get("enum", ())
        if is_list_of(values, lambda value: isinstance(value, str)) and len(values) == 1:
            yield name, values[0]


def _counts(rules: Schema, lower: str, upper: str, path: _Path) -> tuple[int, int | None]:
    for name in rules.keys() & {lower, upper}:
        is_count = is_integer(rules[name]) and rules[name] >= 0
        require(is_count, str(path.into(name)), rules[name], "a whole number from 0 up")
    return rules.get(lower, 0), rules.get(upper)


def _limits(rules: Schema, names: tuple[str, str], path: _Path) -> list[Limit]:
    given = [name for name in names if name in rules]
    for name in given:
        holds = is_integer(rules[name]) or is_number(rules[name])
        require(holds, str(path.into(name)), rules[name], "a number")
    return [Limit(Fraction(str(rules[name])), name.startswith("exclusive")) for name in given]


def _string(rules: Schema, path: _Path) -> Expression:
    least, most = _counts(rules, "minLength", "maxLength", path)
    if most is not None and least > most:
        return None
    if not (forms := sorted(rules.keys() & {"format", "pattern"})):
        return f'"{repeated(JSON_CHARACTER, least, most)}"'
    if "format" in rules:
        require_choice(str(path.into("format")), rules["format"], FORMATS)
    pattern = rules["pattern"] if "pattern" in rules else FORMATS[rules["format"]]
    found = translate(pattern, str(path.into(forms[0])), in_json=True)
    # A pattern has only to be found in the text. With no anchor, people mean the whole text.
    is_open = len(found.anchors) == 1
    is_too_long = most is not None and (is_open or found.longest > most)
    if len(forms) > 1 or found.shortest < least or is_too_long:
        raise JaxbartError(
            f"{path} has a {forms[0]} and other limits on its text, which jaxbart cannot enforce "
            "together; say them all in one pattern."
        )
    before, after = (f"{JSON_CHARACTER}*" * (found.anchors == {anchor}) for anchor in "$^")
    return f'"{before}(?:{found.expression}){after}"'
