"""Whisper's control tokens, which say the language, the task and the times."""

from dataclasses import dataclass
from typing import Any

from jaxbart.decoding.options import as_ids
from jaxbart.decoding.processors import NO_TOKEN
from jaxbart.errors import JaxbartError, require, suggestion
from jaxbart.hub.settings import Settings
from jaxbart.tokenize.tokenizer import Tokenizer


@dataclass(frozen=True)
class SpeechVocabulary:
    """Its ids are in this order: text, `end`, other control tokens, and times."""

    end: int
    languages: dict[str, int]  # Empty for a model of English alone.
    transcribe: int
    translate: int
    no_timestamps: int

    @staticmethod
    def of(settings: Settings, tokenizer: Tokenizer | None) -> "SpeechVocabulary":
        names = ("endoftext", "transcribe", "translate", "notimestamps")
        ids: Any = [tokenizer and tokenizer.token_id(f"<|{name}|>") for name in names]
        if not (settings.config.source_features and tokenizer) or None in ids:
            raise JaxbartError("This model does not hear; use one such as openai/whisper-base.")
        end, transcribe, translate, no_timestamps = ids
        of_languages = range(settings.start_token + 1, min(transcribe, translate))
        languages = {tokenizer.name(id).strip("<|>"): id for id in of_languages}
        # Older checkpoints do not say. Those of English alone have GPT-2's vocabulary.
        is_multilingual = settings.speech.get("is_multilingual", end != 50256)
        ends = as_ids(settings.options.get("eos_token_id"))
        require(ends == (end,), "This model's eos_token_id", ends, f"{end}, for <|endoftext|>")
        languages = languages if is_multilingual else {}
        return SpeechVocabulary(end, languages, transcribe, translate, no_timestamps)

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1

    @property
    def first_time(self) -> int:
        """The token for 0 s. Each later one is 20 ms more."""
        return self.no_timestamps + 1

    def code(self, language: Any) -> str:
        """Of a language that is given by its code, its token or its English name."""
        from babel import Locale  # Late, since few need it.

        require(isinstance(language, str), "language", language, "a code such as en")
        codes, names = list(self.languages) or ["en"], Locale("en").languages
        known = {names.get(x, x).lower(): x for x in codes} | {x: x for x in codes}
        name = language.strip("<|> ").lower().replace("_", "-").partition("-")[0]
        if name not in known:
            raise JaxbartError(
                f"The model does not know the language {language!r:.40}.{suggestion(name, known)} "
                f"It knows {', '.join(sorted(codes))}."
            )
        return known[name]

    def language_of(self, token: Any) -> str | None:
        return next((code for code, id in self.languages.items() if id == token), None)

    def opening(self, language: str | None, *, translates: bool, timestamps: bool) -> list[int]:
        """What follows the start token. NO_TOKEN stands for a language that is not yet known."""
        task = self.translate if translates else self.transcribe
        told = [self.languages.get(language or "", NO_TOKEN), task] if self.languages else []
        return told if timestamps else [*told, self.no_timestamps]
