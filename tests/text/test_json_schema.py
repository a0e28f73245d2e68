import json
import random
import re

import pytest

from orlop.errors import UsageError
from orlop.text.grammar import raw_grammar
from text.constraints import Validator, sample, value_near, whole_schema
from text.conversations import TOKENIZER, follows

AGE = {"type": "integer", "minimum": 200, "maximum": 210}


def fitting(schema, values, strict=True):
    grammar = raw_grammar(TOKENIZER, schema, strict=strict)
    texts = (json.dumps(value, ensure_ascii=False) for value in values)
    return [json.loads(text) for text in texts if follows(grammar, TOKENIZER, text)]


def test_what_is_accepted_is_what_a_validator_accepts():
    compared = ended = 0
    for seed in range(200):
        chance = random.Random(seed)
        schema = whole_schema(chance)
        validator, values = Validator(schema), [value_near(chance, schema) for _ in range(25)]
        try:
            grammar = raw_grammar(TOKENIZER, schema, strict=True)
        except UsageError as error:
            if "no value fits" in str(error):
                assert not any(map(validator.is_valid, values)), schema
            else:
                assert re.search("'(oneOf|minProperties)' at", str(error)), schema
            continue
        for value in values:
            spellings = (json.dumps(v, ensure_ascii=False) for v in orderings(value))
            accepted = any(follows(grammar, TOKENIZER, text) for text in spellings)
            assert accepted == validator.is_valid(value), (schema, value)
            compared += accepted
        for text in filter(None, (sample(grammar, TOKENIZER, n, "", b'"]},a1') for n in range(3))):
            assert validator.is_valid(json.loads(text)), (schema, text)
            ended += 1
    assert compared > 1000 and ended > 300


def orderings(value):
    """Yield the value with its keys in every order."""
    if isinstance(value, list) and value:
        yield from ([head, *rest] for head in orderings(value[0]) for rest in orderings(value[1:]))
    elif isinstance(value, dict) and value:
        for key in value:
            others = {other: item for other, item in value.items() if other != key}
            yield from (
                {key: v, **rest} for v in orderings(value[key]) for rest in orderings(others)
            )
    else:
        yield value


@pytest.mark.parametrize(
    "odd",
    [
        {"pattern": r"^(?!\.)[a-z]+$"},
        {"pattern": r"\bx"},
        {"pattern": r"(.)\1"},
        {"format": "odd"},
        {"$ref": "other.json"},
        {"not": {"const": "y"}},
        {"if": {"const": "y"}, "then": False},
        {"oneOf": [{"minLength": 1}, {"maxLength": 1}]},
    ],
    ids=str,
)
def test_only_the_keyword_that_cannot_be_enforced_is_relaxed(odd, caplog):
    name = {"type": "string", "maxLength": 3, **odd}
    listed = {"age": {"$ref": "#/$defs/age"}, "name": name}
    schema = {"type": "object", "properties": listed, "$defs": {"age": AGE}}
    values = [{"age": 205, "name": ".x"}, {"age": 30}, {"name": "xxxx"}, {"name": 1}]
    assert fitting(schema, values, strict=False) == values[:1]
    place = f"'{next(iter(odd))}' at '#/properties/name'"
    assert [place in record.message for record in caplog.records] == [True]
    with pytest.raises(UsageError, match=re.escape(place)):
        fitting(schema, values)


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"properties": {"a": {"minimum": "3"}}}, "'minimum' at '#/properties/a'"),
        ({"$defs": {"unused": {"type": "nothing"}}}, "'type' at '#/$defs/unused'"),
        ({"items": {"$ref": "#/nowhere"}}, "'$ref' at '#/items'"),
        ({"$ref": "#"}, "'$ref'"),
        ({"required": "a"}, "'required'"),
        ({"anyOf": []}, "'anyOf'"),
        ({"properties": {"a": "string"}}, "'#/properties/a'"),
        ({"maximum": float("inf")}, "'maximum'"),
        ({"type": "integer", "minimum": 1.2, "maximum": 1.8}, "no value fits"),
        ({"type": "array", "minItems": 1, "items": {"$ref": "#"}}, "no value fits"),
        ([], "must be an object"),
        ({"const": "a" * (1 << 20)}, "1,048,576 characters"),
        (json.loads('{"items":' * 200 + "{}" + "}" * 200), "128 deep"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_invalid_schema_is_refused_by_name(schema, named):
    with pytest.raises(UsageError, match=re.escape(named)) as raised:
        raw_grammar(TOKENIZER, schema)
    assert "\n" not in str(raised.value)


def test_a_schema_means_the_same_inline_and_behind_a_reference():
    person = {"type": "object", "properties": {"age": AGE}, "required": ["age"]}
    values = [{"age": 200}, {"age": 200, "more": 1}, {"age": 199}, {}]
    reference = {"$ref": "#/definitions/a~1b"}
    for schema in (
        person,
        reference,
        {"allOf": [reference]},
        {"anyOf": [reference, {"type": "null"}]},
        {"$ref": "#named", "description": "With a sibling.", "type": "object"},
    ):
        definitions = {"definitions": {"a/b": {**person, "$anchor": "named"}}}
        assert fitting({**schema, **definitions}, values) == values[:1]


def test_merged_objects_take_the_keys_of_both_in_order():
    base = {"properties": {"why": {"type": "string"}}}
    schema = {"allOf": [base], "properties": {"n": AGE}, "required": ["why", "n"]}
    values = [{"why": "", "n": 200}, {"n": 200, "why": ""}, {"why": "", "n": 200, "more": 1}]
    assert fitting(schema, values) == values[:1]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"minimum": -(2**63), "maximum": 2**63 - 1}, [-(2**63), 2**63 - 1], [2**63, -(2**63) - 1]),
        ({"exclusiveMinimum": 0, "maximum": 1}, [1e-07, 1, 0.5], [0, 1.01, 1e20]),
        ({"maximum": 1.7976931348623157e308}, [10**300, -5], [10**309]),
        ({"minimum": 1, "exclusiveMinimum": True}, [1.5], [1]),
        ({"maxItems": 2**53, "minItems": 1, "maxLength": 10**12}, [[1], "a"], [[]]),
        ({"maxItems": 3000}, [[1] * 3000], [[1] * 3001]),
        ({"items": [{"const": 1}], "additionalItems": False}, [[1]], [[2], [1, 1]]),
        ({"anyOf": [{"not": {}}, {"type": "STRING", "enum": None}]}, ["a"], [1]),
        ({"properties": {"a": {"required": True}}}, [{"a": 1}], [{}]),
        ({"propertyNames": {"pattern": "^x"}}, [{"xy": 1}], [{"y": 1}]),
        ({"propertyNames": {"enum": ["x"]}}, [{"x": 1}], [{"y": 1}]),
        ({"pattern": r"(^|/)[\w-.[]{2}?(/|$)|^\{,$"}, ["a/-[/", "{,"], ["abc", "éa"]),
        ({"pattern": "(?i)^ab.$"}, ["ABc"], ["ab\n"]),
        ({"format": "date"}, ["2024-02-29"], ["2023-02-29", "2024-04-31"]),
        ({"format": "date-time"}, ["2024-12-31T23:59:59.5+01:00"], ["2024-12-31T23:59:59"]),
        ({"format": "duration"}, ["P1Y2MT3S", "P2W"], ["P", "P1S"]),
        ({"format": "email"}, ["a.b+c@d-e.org"], ["a@", "a..b@c"]),
        ({"format": "ipv4"}, ["192.0.2.255"], ["192.0.2.256"]),
        ({"format": "ipv6"}, ["::", "2001:db8::1", "1:2:3:4:5:6:7::"], ["1::2::3", "1:2"]),
        ({"format": "uri"}, ["https://example.com/a%20b?c=d#e"], ["a b", "x:%z"]),
        ({"format": "uuid"}, ["123e4567-e89b-12d3-a456-426614174000"], ["123e4567"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_keywords_hold_exactly(schema, good, bad):
    assert fitting(schema, good + bad) == good


@pytest.mark.parametrize("step", [None, 0.01, 0.04, 0.25, 1, 2, 3, 25])
def test_numbers_hold_exactly(step):
    values = [
        n // 100 if n % 100 == 0 else n / 100 for n in (*range(-130, 130), *range(0, 13000, 100))
    ]
    for bounds in (
        {},
        {"minimum": -1.05, "maximum": 100},
        {"exclusiveMinimum": 0.25},
        {"maximum": 0.75},
    ):
        schema = {"type": "number", **bounds, **({"multipleOf": step} if step else {})}
        assert fitting(schema, values) == list(filter(Validator(schema).is_valid, values))


def test_one_of_is_enforced_where_its_branches_exclude_each_other():
    def pet(kind):
        return {"type": "object", "properties": {"kind": {"const": kind}}, "required": ["kind"]}

    schema = {"oneOf": [{"$ref": "#/$defs/cat"}, pet("dog")], "$defs": {"cat": pet("cat")}}
    assert fitting(schema, [{"kind": "cat"}, {"kind": "cow"}]) == [{"kind": "cat"}]


def test_large_schemas_work_or_state_their_limit():
    assert fitting({"enum": [f"v{n}" for n in range(3000)]}, ["v2999", "v3000"]) == ["v2999"]
    wide = {"properties": {f"k{n}": {"type": "null"} for n in range(400)}}
    assert fitting(wide, [{"k7": None, "k399": None}, {"k400": None}]) == [
        {"k7": None, "k399": None}
    ]
    deep = json.loads('{"type": "array", "items":' * 120 + "{}" + "}" * 120)
    assert fitting(deep, [[[[]]], [[1]]]) == [[[[]]]]
    links = {f"d{at}": {"$ref": f"#/$defs/d{at + 1}"} for at in range(15_000)}
    with pytest.raises(UsageError, match="over 128 schemas"):
        fitting({"$ref": "#/$defs/d0", "$defs": {**links, "d15000": {}}}, [])
