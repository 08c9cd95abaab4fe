"""A registry behind a private CA, which also demands a client certificate."""

from tests.lab.needs import need_program

NAME = "tls.test:8443"

_NGINX = """\
daemon off; master_process off; pid /run/nginx.pid; events {{}}
http {{ access_log off; server {{
    listen 8443 ssl; ssl_certificate {0}/ca.crt; ssl_certificate_key {0}/me.key;
    ssl_verify_client on; ssl_client_certificate {0}/ca.crt;
    location / {{ proxy_pass {1}; }}
}} }}
"""


def serve_with_client_certificates(box, url, folder):
    """Serves the registry at `url` as NAME. `folder` gets ca.crt, me.cert and me.key."""
    need_program("nginx", "openssl")
    box.path(folder).mkdir(parents=True)
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=tls.test"
    files = ["-keyout", f"{folder}/me.key", "-out", f"{folder}/ca.crt"]
    box.run("openssl", *request.split(), "-addext", "subjectAltName=DNS:tls.test", *files)
    box.write(f"{folder}/me.cert", box.path(f"{folder}/ca.crt").read_text())
    box.add_names("127.0.0.1", "tls.test")
    box.write("/etc/front.conf", _NGINX.format(folder, url))
    box.run("mkdir", "-p", "/var/lib/nginx", "/var/log/nginx")
    front = box.spawn("nginx", "-c", "/etc/front.conf", log=box.folder / "nginx.log")
    front.wait_for(box.path("/run/nginx.pid").exists, "nginx")
    return front
