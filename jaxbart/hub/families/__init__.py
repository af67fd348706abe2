"""Every family of checkpoints that loads."""

from dataclasses import asdict

from jaxbart.config import DROPOUTS, Config, Side
from jaxbart.errors import JaxbartError
from jaxbart.functional.spec import block_spec
from jaxbart.hub.families.bart import BART, M2M100, MARIAN, MBART, PEGASUS
from jaxbart.hub.families.bert import BERT, DISTILBERT, MPNET, ROBERTA, XLM_ROBERTA
from jaxbart.hub.families.gpt2 import GPT2
from jaxbart.hub.families.llama import LLAMA, QWEN3
from jaxbart.hub.families.modernbert import MODERNBERT
from jaxbart.hub.families.t5 import MT5, T5, UMT5
from jaxbart.hub.families.t5gemma import T5GEMMA
from jaxbart.hub.families.whisper import WHISPER
from jaxbart.hub.family import NATIVE, Family

_ENCODER_DECODERS = (BART, MBART, MARIAN, PEGASUS, M2M100, T5, MT5, UMT5, T5GEMMA, WHISPER)
_ENCODERS = (BERT, ROBERTA, XLM_ROBERTA, MPNET, DISTILBERT, MODERNBERT)
_DECODERS = (GPT2, LLAMA, QWEN3)
FAMILIES = {family.model_type: family for family in (*_ENCODER_DECODERS, *_ENCODERS, *_DECODERS)}


def family_named(model_type: object) -> Family:
    known = FAMILIES | {NATIVE.model_type: NATIVE}
    if not (isinstance(model_type, str) and model_type in known):
        raise JaxbartError(
            f"this is a {model_type!r} model. jaxbart loads {', '.join(FAMILIES)}; "
            "try facebook/bart-large-cnn."
        )
    return known[model_type]


def family_that_holds(config: Config, preferred: Family = NATIVE) -> Family:
    """A family of `transformers` if one can describe `config`, and otherwise our own."""
    candidates = sorted(FAMILIES.values(), key=lambda family: family is not preferred)
    return next((family for family in candidates if _holds(family, config)), NATIVE)


def _holds(family: Family, config: Config) -> bool:
    try:
        return _function(family.read_config(family.write_config(config))) == _function(config)
    except JaxbartError:
        return False


def _function(config: Config) -> dict[str, object]:
    """What a model computes at inference, however its config spells that."""
    unused = {*DROPOUTS, "init_std", "head_width", "attention_scale"}
    if config.head != "classifier":
        unused |= {"classifier_activation", "classifier_pooling"}
    if config.head == "none":
        unused.add("logit_soft_cap")
    if len(config.sides) == 1:
        unused.add("share_embeddings")
    return {side: _stack_function(config, side) for side in config.sides} | {
        name: value
        for name, value in asdict(config).items()
        if name not in unused and not name.startswith(("encoder_", "decoder_", "rotary_"))
    }


def _stack_function(config: Config, side: Side) -> list[object]:
    shape = config.stack(side)
    function: list[object] = [shape, config.attention_scale or shape.head_width**-0.5]
    for spec in (block_spec(config, side, layer) for layer in range(shape.layers)):
        function.append(spec.window)
        if spec.rotary:
            function += [spec.rotary.frequencies(shape.head_width).tolist(), spec.rotary.gain]
    return function
