"""One model over HTTP, for Hugging Face and OpenAI clients. It needs the extra `serve`."""

from importlib.util import find_spec


def missing_packages() -> list[str]:
    needed = ("fastapi", "prometheus_client", "python_multipart", "uvicorn")
    return [name for name in needed if not find_spec(name)]
