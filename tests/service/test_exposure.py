import signal
import ssl

import bcrypt
import httpx
import pytest
import trustme

from dumpwatch.errors import ConfigError
from dumpwatch.service.exposure import Exposure
from tests.support.kit import Daemon

PATHS = ("/", "/metrics", "/-/healthy", "/-/ready", "/api/v1/runs", "/api/v1/incidents")


def users(password):
    return f"basic_auth_users:\n  ann: {bcrypt.hashpw(password, bcrypt.gensalt(4)).decode()}\n"


def test_loopback_refuses_a_foreign_host_and_nothing_changes_state(dump, tmp_path):
    with Daemon(tmp_path / "state", dump.root) as daemon:
        for path in PATHS:
            for host, code in [
                ("localhost:1", 200),
                ("[::1]:1", 200),
                ("example.test", 403),
                ("127.0.0.1.a.test", 403),
            ]:
                assert daemon.get(path, headers={"Host": host}).status_code == code
            assert daemon.client.post(daemon.url + path).status_code == 405


def test_tls_client_certificates_and_passwords_guard_every_path(dump, tmp_path):
    authority, file = trustme.CA(), tmp_path / "web.yml"
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    tls = """tls_server_config:
      cert_file: server.pem
      key_file: server.pem
      client_ca_file: ca.pem
      client_auth_type: RequireAndVerifyClientCert
      min_version: TLS13\nhttp_server_config: {http2: false, headers: {X-Frame-Options: sameorigin}}\n"""
    file.write_text(tls + users(b"first"))

    def client(issuer, version=ssl.TLSVersion.TLSv1_3):
        context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
        context.maximum_version = version
        if issuer:
            issuer.issue_cert("client").configure_cert(context)
        return httpx.Client(verify=context, trust_env=False, timeout=30)

    with Daemon(tmp_path / "state", dump.root, "--web.config.file", file, client=client(authority)) as daemon:
        for path in PATHS:
            attempts = (None, ("ann", "wrong"), ("bob", "first"), ("ann", "x" * 200), ("ann", "first"))
            assert [daemon.get(path, auth=auth).status_code for auth in attempts] == [401, 401, 401, 401, 200]
        assert daemon.get("/").headers["X-Frame-Options"] == "sameorigin"
        for who in ([None], [trustme.CA()], [authority, ssl.TLSVersion.TLSv1_2]):
            with client(*who) as stranger, pytest.raises(httpx.TransportError):
                stranger.get(daemon.url, auth=("ann", "first"))

        file.write_text(users(b"second"))
        daemon.process.send_signal(signal.SIGHUP)
        daemon.logged("needs a restart")
        file.write_text(tls + users(b"second"))
        daemon.process.send_signal(signal.SIGHUP)
        daemon.logged("reloaded the")
        with client(authority) as anew:
            assert [anew.get(daemon.url, auth=("ann", word)).status_code for word in ("first", "second")] == [401, 200]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("basic_auth_user: {}", "did you mean 'basic_auth_users'"),
        ("basic_auth_users: {ann: secret}", "basic_auth_users.ann: not a bcrypt hash"),
        ("basic_auth_users: {ann: 'secret", "not valid YAML"),
        ("tls_server_config: {cert_file: a, key_file: b}", "cannot use cert_file and key_file"),
        ("tls_server_config: {cert_file: a, key_file: b, client_ca_file: c}", "go together"),
        ("tls_server_config: {cert_file: a, key_file: b, min_version: TLS10}", "min_version: unknown value"),
        ("tls_server_config: {cert_file: a, key: secret}", "key: Prometheus's exporters have this key.*give key_file"),
        ("rate_limit: {burst: 1}", "rate_limit: Prometheus's exporters have this key"),
        ('http_server_config: {headers: {X-Frame-Options: "a\\nb: c"}}', "http_server_config.headers"),
    ],
)
def test_a_bad_web_configuration_is_refused_without_showing_secrets(tmp_path, text, message):
    (tmp_path / "web.yml").write_text(text)
    with pytest.raises(ConfigError, match=message) as raised:
        Exposure(str(tmp_path / "web.yml"))
    assert ": secret" not in str(raised.value) and "'secret" not in str(raised.value)
