"""One model over HTTP, for Hugging Face and OpenAI clients. It needs the extra `serve`."""

from importlib.util import find_spec


def missing_packages() -> list[str]:
    return [name for name in ("fastapi", "prometheus_client", "uvicorn") if not find_spec(name)]
