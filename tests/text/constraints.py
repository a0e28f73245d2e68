"""Ways to try a grammar, and generated schemas with values that nearly fit them."""

import random
from fractions import Fraction

import numpy as np
from jsonschema import Draft202012Validator, ValidationError, validators

from orlop.text import prepare_turn
from text.conversations import CHATML, TOKENIZER, follows, said, template

HELLO = [said("user", "Hi")]


def permits(text, source=CHATML, **options):
    return follows(prepare_turn(template(source), HELLO, **options).grammar, TOKENIZER, text)


def tool(name, schema, **keys):
    return {"type": "function", "function": {"name": name, "parameters": schema, **keys}}


def sample(grammar, tokenizer, seed, start="", favoured=(), limit=400):
    """Return a random reply that the masks allow, or None if it does not end."""
    matcher, chance = grammar.matcher(), random.Random(seed)
    ids = tokenizer.encode_inside(start, special=True)
    assert all(map(matcher.accept, ids))
    favoured = np.array([*favoured, *tokenizer.end_ids])
    for _ in range(limit):
        mask = matcher.mask()
        if mask is None:
            return tokenizer.decode(ids)
        bits = np.unpackbits(mask.view("u1"), bitorder="little")
        liked = favoured[bits[favoured] == 1]
        token = int(
            chance.choice(liked if len(liked) and chance.random() < 0.8 else bits.nonzero()[0])
        )
        assert matcher.accept(token), matcher.error
        if token in tokenizer.end_ids:
            return tokenizer.decode(ids)
        ids.append(token)
    return None


def _exact_multiple(validator, step, value, schema):
    """jsonschema divides doubles, and so finds that 0.3 is no multiple of 0.1."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


Validator = validators.extend(Draft202012Validator, {"multipleOf": _exact_multiple})

KEYS = ["a", "ab", "b", "c d"]
NUMBERS = [-12, -1.5, -1, 0, 0.25, 0.3, 1, 2, 3, 9.75, 10, 105]
STRINGS = ["", "a", "ab", "b1", "abc", 'é"\n', "12", "true", "[a"]
SCALARS = [None, True, False, *NUMBERS, *STRINGS]
PATTERNS = ["^a", "b$", "^[a-c]+$", r"\d", "^(a|b.)$", r"^\s*$|c", '"']


def any_value(chance, depth=2):
    kind = chance.randrange(5 if depth else 3)
    if kind == 3:
        return [any_value(chance, depth - 1) for _ in range(chance.randrange(4))]
    if kind == 4:
        return {key: any_value(chance, depth - 1) for key in KEYS if chance.random() < 0.4}
    return chance.choice(SCALARS)


def any_schema(chance, depth=2, kind=None):
    """Objects always say whether they take other keys, so orlop adds no rule of its own."""

    def part():
        return any_schema(chance, depth - 1)

    def some(**keywords):
        return {key: make() for key, make in keywords.items() if chance.random() < 0.35}

    def pick(choices):
        return lambda: chance.choice(choices)

    kinds = ["number", "integer", "string", "enum", "types"]
    deeper = ["array", "object", "object", "anyOf", "oneOf", "allOf", "$ref"]
    match kind := kind or chance.choice(kinds + deeper * (depth > 0)):
        case "number" | "integer":
            bounds = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
            chosen = chance.sample(bounds, chance.randrange(3))
            steps = some(multipleOf=pick([1, 3, 0.25, 0.1]))
            return {"type": kind, **steps, **{key: chance.choice(NUMBERS) for key in chosen}}
        case "string":
            counts = some(minLength=pick([1, 2]), maxLength=pick([0, 2, 3]))
            return {"type": kind, **counts, **some(pattern=pick(PATTERNS))}
        case "enum":
            return {"enum": [any_value(chance, 1) for _ in range(3)]}
        case "types":
            types = ["null", "boolean", "integer", "string", "array", "object"]
            return some(
                type=lambda: chance.sample(types, 2), minLength=pick([2]), maximum=pick([2])
            )
        case "array":
            counts = some(minItems=pick([1, 2]), maxItems=pick([0, 2, 3]))
            return {
                "type": kind,
                **counts,
                **some(items=part, prefixItems=lambda: [part(), part()]),
            }
        case "object":
            keys = [key for key in KEYS if chance.random() < 0.5]
            more = some(
                required=lambda: [key for key in keys if chance.random() < 0.6],
                minProperties=pick([0, 1]),
                maxProperties=pick([1, 2, 3]),
                patternProperties=lambda: {"^a": part()},
            )
            others = chance.choice([False, False, True, part()])
            listed = {key: part() for key in keys}
            return {"type": kind, "properties": listed, "additionalProperties": others, **more}
        case "$ref":
            return {"$ref": "#/$defs/shared", **some(maxLength=pick([2]), maxItems=pick([2]))}
    return {kind: [part(), part()]}


def whole_schema(chance, kind=None):
    recursive = {
        "anyOf": [any_schema(chance, 0), {"type": "array", "items": {"$ref": "#/$defs/shared"}}]
    }
    return {**any_schema(chance, kind=kind), "$defs": {"shared": recursive}}


def value_near(chance, schema):
    """Return a value of about the right structure, which may or may not fit."""
    if not isinstance(schema, dict) or chance.random() < 0.1:
        return any_value(chance, 1)
    if branches := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return value_near(chance, chance.choice(branches))
    if "enum" in schema:
        return chance.choice(schema["enum"])
    match schema.get("type"):
        case "object":
            listed, others = schema["properties"], schema["additionalProperties"]
            keys = [key for key in KEYS if chance.random() < (0.7 if key in listed else 0.1)]
            return {key: value_near(chance, listed.get(key, others)) for key in keys}
        case "array":
            parts = [*schema.get("prefixItems", []), *[schema.get("items")] * 4]
            return [value_near(chance, part) for part in parts[: chance.randrange(5)]]
        case "number" | "integer" | "string":
            return chance.choice(STRINGS if schema["type"] == "string" else NUMBERS)
    return any_value(chance, 1)
