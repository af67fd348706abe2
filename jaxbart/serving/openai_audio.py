"""OpenAI's routes for speech: transcriptions, and translations into English."""

import asyncio
import itertools
import threading
from dataclasses import asdict
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Form, UploadFile
from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import PlainTextResponse, Response

from jaxbart.files.audio import Audio
from jaxbart.serving.limits import require_at_most
from jaxbart.serving.openai import require_served
from jaxbart.serving.responses import json_response
from jaxbart.serving.service import Served, Service
from jaxbart.serving.threads import in_thread
from jaxbart.tasks.speech.transcripts import Transcript
from jaxbart.tasks.transcribe import Transcriber

router = APIRouter(tags=["OpenAI"])


class Upload(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    file: UploadFile
    model: str | None = None
    language: str | None = None
    response_format: Literal["json", "text", "srt", "verbose_json", "vtt"] = "json"
    temperature: float = Field(default=0, ge=0, le=2)
    granularities: list[Literal["segment"]] = Field(default=[], alias="timestamp_granularities[]")
    stream: Literal["false"] = "false"


@router.post("/v1/audio/transcriptions")
async def transcriptions(body: Annotated[Upload, Form()], service: Served) -> Response:
    """The text of a recording, in the language that is spoken."""
    return await _answer(service, body, "transcribe")


@router.post("/v1/audio/translations")
async def translations(body: Annotated[Upload, Form()], service: Served) -> Response:
    """The text of a recording, in English."""
    return await _answer(service, body, "translate")


async def _answer(service: Service, body: Upload, task: str) -> Response:
    require_served(service, body.model)
    settings: dict[str, Any] = {"language": body.language, "temperature": body.temperature}
    transcriber = Transcriber(service.runtime, translate=task == "translate", **settings)
    audio = await in_thread(_checked, body.file, service.limits.audio_seconds)
    transcript = await _while_wanted(transcriber, audio)
    if body.response_format == "text":
        return PlainTextResponse(transcript.text + "\n")
    if body.response_format in ("srt", "vtt"):
        return PlainTextResponse(transcript.subtitles(body.response_format))
    if body.response_format == "json":
        return json_response({"text": transcript.text})
    segments = [{"id": id} | asdict(segment) for id, segment in enumerate(transcript.segments)]
    return json_response({"task": task} | asdict(transcript) | {"segments": segments})


def _checked(upload: UploadFile, most_seconds: int) -> Audio:
    """A small file may unpack to any length, so it is read through once before any work."""
    audio = Audio.of(upload.file, "file")
    seconds = sum(1 for _ in itertools.islice(audio.blocks(), most_seconds + 1))
    require_at_most(most_seconds, seconds, "seconds of sound")
    return audio


async def _while_wanted(transcriber: Transcriber, audio: Audio) -> Transcript:
    """Requests' threads share the engine's batches. One stops a window after its client leaves."""
    has_left = threading.Event()

    def stop_if_left(_: float) -> None:
        if has_left.is_set():
            raise ConnectionAbortedError

    transcriber.on_progress = stop_if_left
    try:
        [transcript] = await asyncio.to_thread(list, transcriber.run([audio]))
    finally:
        has_left.set()
    return transcript
