"""A real nginx in front of the verifier, with TLS and a path prefix."""

from contextlib import contextmanager

from dipmark_vllm.launch.local_server import free_port
from tests.gateways import nginx

RECIPE = "proxy_http_version 1.1; proxy_set_header X-Forwarded-For $remote_addr;"
SERVER = """server {{
  listen 127.0.0.1:{port} ssl; ssl_certificate tls.crt; ssl_certificate_key tls.key;
  location /tools/verifier/ {{
    proxy_pass {url}/;
    client_max_body_size 64m;
    {recipe} proxy_request_buffering off; proxy_buffering off;
  }}
}}"""


@contextmanager
def tls_proxy(folder, url, recipe=RECIPE):
    port = free_port()
    with nginx(folder, SERVER.format(port=port, url=url, recipe=recipe), port) as root:
        yield f"{root}/tools/verifier/"
