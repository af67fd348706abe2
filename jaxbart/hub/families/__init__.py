"""Every family of checkpoints that loads."""

from dataclasses import asdict

from jaxbart.config import DROPOUTS, Config
from jaxbart.errors import JaxbartError
from jaxbart.hub.families.bart import BART, M2M100, MARIAN, MBART, PEGASUS
from jaxbart.hub.families.bert import BERT, DISTILBERT, MPNET, ROBERTA, XLM_ROBERTA
from jaxbart.hub.families.gpt2 import GPT2
from jaxbart.hub.families.t5 import MT5, T5
from jaxbart.hub.family import NATIVE, Family

_ENCODER_DECODERS = (BART, MBART, MARIAN, PEGASUS, M2M100, T5, MT5)
_ENCODERS = (BERT, ROBERTA, XLM_ROBERTA, MPNET, DISTILBERT)
FAMILIES = {family.model_type: family for family in (*_ENCODER_DECODERS, *_ENCODERS, GPT2)}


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
    """The fields that decide what a model computes at inference."""
    unused = {*DROPOUTS, "init_std", "head_width"}
    if config.head != "classifier":
        unused.add("classifier_activation")
    return {side: config.stack(side) for side in config.sides} | {
        name: value
        for name, value in asdict(config).items()
        if name not in unused and not name.startswith(("encoder_", "decoder_"))
    }
