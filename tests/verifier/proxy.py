"""A real nginx in front of the verifier, with TLS and a path prefix."""

import socket
import subprocess
from contextlib import contextmanager, suppress

from dipmark_vllm.launch.local_server import free_port
from tests.support import program, wait_for

RECIPE = "proxy_http_version 1.1; proxy_set_header X-Forwarded-For $remote_addr;"
NGINX = """daemon off; master_process off; pid nginx.pid; events {{}}
http {{
  access_log off;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  server {{
    listen 127.0.0.1:{port} ssl; ssl_certificate tls.crt; ssl_certificate_key tls.key;
    location /tools/verifier/ {{
      proxy_pass {url}/;
      client_max_body_size 64m;
      {recipe} proxy_request_buffering off; proxy_buffering off;
    }}
  }}
}}"""


@contextmanager
def tls_proxy(folder, url, recipe=RECIPE):
    port = free_port()
    certificate = ["-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    files = ["-keyout", "tls.key", "-out", "tls.crt"]
    subprocess.run([program("openssl"), "req", *certificate, *files], cwd=folder, check=True)
    (folder / "nginx.conf").write_text(NGINX.format(port=port, url=url, recipe=recipe))

    def is_listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen([program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
        try:
            wait_for(is_listening)
            yield f"https://127.0.0.1:{port}/tools/verifier/"
        finally:
            nginx.terminate()
