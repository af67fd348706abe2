"""faster-whisper, with timestamps. With a batch size, it is the pipeline that cuts at pauses."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import faster_whisper

from benchmarks.workers.protocol import Output, Run, serve


def load(model: str, precision: str, threads: int, task: str, replicas: int = 1) -> Run:
    whisper = faster_whisper.WhisperModel(
        model, "cpu", compute_type=precision, cpu_threads=threads // replicas, num_workers=replicas
    )

    def run(recordings: list[Any], size: int | None, options: dict[str, Any]) -> list[Output]:
        batched = faster_whisper.BatchedInferencePipeline(whisper).transcribe
        transcribe = partial(batched, batch_size=size) if size else whisper.transcribe

        def one(recording: list[str]) -> Output:
            segments, _ = transcribe(recording[0], without_timestamps=False, **options)
            return {"text": "".join(segment.text for segment in segments)}

        with ThreadPoolExecutor(replicas) as pool:
            return list(pool.map(one, recordings))

    return run


if __name__ == "__main__":
    serve(load)
