"""Every kind of constraint, judged by a real validator, on a model that knows no JSON."""

import json
import re

import jsonschema
import pytest
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.structured_output.backend_guidance import serialize_guidance_grammar
from vllm.v1.structured_output.backend_types import StructuredOutputOptions

from tools.oracle import TOLERANCE, check, generate, greedy, worst_error
from tools.tiny import engine, random_prompt, tiny_model

pytestmark = pytest.mark.emulated


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SMALL = {"type": "integer", "minimum": -5, "maximum": 40}
SCHEMAS = [
    record(age=SMALL, name={"type": "string", "pattern": "^[A-Z][a-z]{1,5}$"}),
    record(kind={"enum": ["cat", "犬", 3, None]}, tame={"type": "boolean"}),
    {"type": "array", "items": SMALL, "minItems": 2, "maxItems": 4},
    record(inner=record(either={"anyOf": [SMALL, {"type": "null"}]})),
    {"$defs": {"n": SMALL}, **record(a={"$ref": "#/$defs/n"}, b={"const": "fixed"})},
]
ENGINES = {
    "xgrammar": {"structured_outputs_config": {"backend": "xgrammar"}},
    "guidance": {
        "structured_outputs_config": {"backend": "guidance"},
        "async_scheduling": False,
        "enforce_eager": True,
    },
}


@pytest.fixture(params=ENGINES)
def llm(request):
    options = dict(ENGINES[request.param])
    options["structured_outputs_config"] = {
        **options["structured_outputs_config"],
        "disable_any_whitespace": True,
    }
    return engine(**options)


def constrained(seed=0, extra=None, **constraint):
    rule = StructuredOutputsParams(**constraint)
    return SamplingParams(structured_outputs=rule, seed=seed, max_tokens=200, n=2, **extra or {})


def texts(llm, *params):
    prompts = [random_prompt(3 + 60 * index) for index in range(len(params))]
    outputs = generate(llm, prompts, list(params))
    assert {c.finish_reason for output in outputs for c in output.outputs} == {"stop"}
    return [[completion.text for completion in output.outputs] for output in outputs]


def test_json_schemas(llm):
    params = [constrained(seed, json=schema) for seed, schema in enumerate(SCHEMAS)]
    for schema, completions in zip(SCHEMAS, texts(llm, *params), strict=True):
        for text in completions:
            jsonschema.validate(json.loads(text), schema)


def test_regex_choice_grammar_and_object(llm):
    closing = {"logit_bias": dict.fromkeys(llm.get_tokenizer().encode('"}'), 6.0)}
    regex, choice, grammar, objects = texts(
        llm,
        constrained(regex=r"[0-9]{3}-[a-f]{2}"),
        constrained(choice=["north", "south"]),
        constrained(grammar='root ::= "(" digit "+" digit ")"\ndigit ::= "1" | "2"'),
        constrained(json_object=True, extra=closing),
    )
    assert all(re.fullmatch(r"[0-9]{3}-[a-f]{2}", text) for text in regex)
    assert set(choice) <= {"north", "south"}
    assert all(re.fullmatch(r"\([12]\+[12]\)", text) for text in grammar)
    assert all(isinstance(json.loads(text), dict) for text in objects)


TAG = {"structures": [{"begin": "@call", "schema": SCHEMAS[0], "end": "!"}], "triggers": ["@c"]}


def test_structural_tag():
    llm = engine(max_num_seqs=2, enforce_eager=True)
    eager = {"logit_bias": dict.fromkeys(llm.get_tokenizer().encode("@c"), 8.0)}
    params = constrained(structural_tag=json.dumps(TAG), extra=eager)
    (output,) = generate(llm, [random_prompt(4)], params)
    calls = [call for c in output.outputs for call in re.findall(r"@c(.*?)!", c.text, re.DOTALL)]
    assert calls
    for call in calls:
        jsonschema.validate(json.loads(call.removeprefix("all")), SCHEMAS[0])


def test_a_structural_tag_is_refused_while_guidance_would_drop_its_schema():
    grammar = serialize_guidance_grammar(StructuredOutputOptions.STRUCTURAL_TAG, TAG)
    assert '%json {"grammars"' in grammar, "vLLM has mended this: remove the refusal"
    llm = engine(max_num_seqs=2, **ENGINES["guidance"])
    with pytest.raises(VLLMValidationError, match="xgrammar"):
        generate(llm, [random_prompt(4)], constrained(structural_tag=json.dumps(TAG)))


def test_a_plain_neighbour_is_unchanged(llm):
    prompts = [random_prompt(5), random_prompt(6), random_prompt(7)]
    plain, bound, other = generate(llm, prompts, [greedy(), constrained(json=SCHEMAS[0]), greedy()])
    jsonschema.validate(json.loads(bound.outputs[0].text), SCHEMAS[0])
    for output in (plain, other):
        assert worst_error(tiny_model(), output) <= TOLERANCE[llm.model_config.dtype]


def test_a_finished_grammar_stops_despite_min_tokens(llm):
    assert texts(llm, constrained(choice=["ok"], extra={"min_tokens": 9})) == [["ok", "ok"]]


@pytest.mark.parametrize("bad", [{"json": {"type": "wombat"}}, {"regex": "(("}, {"json": "{"}])
def test_a_bad_constraint_fails_alone(llm, bad):
    with pytest.raises(VLLMValidationError):
        generate(llm, [random_prompt(3)], constrained(**bad))
    check(llm, [random_prompt(3)])


def test_a_schema_that_needs_the_other_backend():
    llm, even = engine(), record(n={**SMALL, "multipleOf": 2})
    texts(llm, constrained(choice=["a"]))
    (output,) = generate(llm, [random_prompt(3)], constrained(json=even))
    for completion in output.outputs:
        if completion.finish_reason == "stop":
            jsonschema.validate(json.loads(completion.text), even)
    assert "error" not in {completion.finish_reason for completion in output.outputs}
    check(llm, [random_prompt(3)])
