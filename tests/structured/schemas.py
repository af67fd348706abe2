"""Random schemas, with every keyword that is enforced."""

from hypothesis import strategies as st

NAMES = st.text('ab"\\é.', min_size=1, max_size=2)
CONSTANTS = st.none() | st.booleans() | st.integers(-20, 20) | NAMES | st.lists(NAMES, max_size=1)
PATTERNS = ["^[a-c]{2}$", r"^\d+\.\S", 'x"$', r"[^a]\W", r"^(?i:ab|\n)\\?$", "^.{1,3}$"]
FORMATS = ["date", "time", "date-time", "uuid", "email", "uri"]


def typed(kind, **optional):
    return st.fixed_dictionaries({"type": st.just(kind)}, optional=optional)


def bounded(kind):
    low, high = st.integers(-300, 5) | st.just(-0.25), st.integers(7, 2000) | st.just(7.125)
    return typed(kind, minimum=low, exclusiveMinimum=low, maximum=high, exclusiveMaximum=high)


@st.composite
def objects(draw, values):
    properties = draw(st.dictionaries(NAMES, values, min_size=1, max_size=3))
    required = [name for name in properties if draw(st.booleans())]
    closed = {"additionalProperties": False}
    return {"type": "object", "properties": properties, "required": required} | closed


def containers(values):
    counts = {"minItems": st.integers(0, 2), "maxItems": st.integers(2, 3)}
    some = st.lists(values, min_size=1, max_size=2)
    return st.one_of(
        objects(values),
        st.builds(lambda x, items: x | {"items": items}, typed("array", **counts), values),
        st.builds(lambda x: {"type": "array", "prefixItems": x}, some),
        st.builds(lambda x: {"type": "object", "additionalProperties": x}, values),
        st.builds(lambda x: {"anyOf": x}, some),
    )


SCALARS = st.one_of(
    typed("string", minLength=st.integers(0, 2), maxLength=st.integers(2, 5)),
    st.builds(lambda x: {"type": "string", "pattern": x}, st.sampled_from(PATTERNS)),
    st.builds(lambda x: {"type": "string", "format": x}, st.sampled_from(FORMATS)),
    bounded("integer"),
    bounded("number"),
    st.just({"type": ["boolean", "null"]}),
    st.builds(lambda x: {"enum": x}, st.lists(CONSTANTS, min_size=1, max_size=3)),
)
SCHEMAS = containers(st.recursive(SCALARS, containers, max_leaves=4))
