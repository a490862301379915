"""vLLM's HTTP routes, by who may use them. One that is not listed is the operator's alone."""

import re

_GENERATING_ROUTES = {
    "/v1/chat/completions",
    "/v1/chat/completions/batch",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/inference/v1/generate",
    "/cohere/v2/chat",
    "/invocations",
}
# These use the model, and neither change the server nor reach another client's requests.
_OTHER_CLIENT_ROUTES = {
    "/v1/models",
    "/v1/messages/count_tokens",
    "/v1/audio/transcriptions",
    "/v1/audio/translations",
    "/v1/realtime",
    "/v1/decisions",
    "/v1/systemone",
    "/generative_scoring",
    "/v1/embeddings",
    "/v2/embed",
    "/pooling",
    "/classify",
    "/score",
    "/v1/score",
    "/rerank",
    "/v1/rerank",
    "/v2/rerank",
    "/v1/chat/completions/render",
    "/v1/completions/render",
    "/v1/messages/render",
    "/v1/responses/render",
    "/v1/chat/completions/derender",
    "/v1/completions/derender",
    "/inference/v1/render_fingerprint",
}
_STORED_RESPONSE_ROUTE = re.compile(r"\A/v1/responses/[^/]+(/cancel)?\Z")
# vLLM asks no API key for these, and probes and scrapers rely on that.
_PUBLIC_ROUTES = {
    "/health",
    "/health_generate",
    "/ping",
    "/load",
    "/version",
    "/metrics",
    "/metrics/",
    "/tokenize",
    "/detokenize",
    "/tokenizer_info",
    "/docs",
    "/openapi.json",
}


def generates(path: str) -> bool:
    return path in _GENERATING_ROUTES


def is_for_clients(path: str) -> bool:
    is_listed = path in _GENERATING_ROUTES or path in _OTHER_CLIENT_ROUTES
    return is_listed or _STORED_RESPONSE_ROUTE.match(path) is not None


def is_public(path: str) -> bool:
    return path in _PUBLIC_ROUTES


def starts_a_turn_by_default(path: str) -> bool:
    """Chat completions start a new turn unless told otherwise. The other routes go on with the last one."""
    return path.startswith("/v1/chat/completions")
