"""`status` and `history` against a real daemon."""

import json
import socket

import bcrypt
import pytest
import trustme
from click.testing import CliRunner

from dumpwatch.cli import main
from tests.support.kit import Daemon, Dump, dumpwatch, until


def run(*arguments, **variables):
    result = CliRunner().invoke(main, list(map(str, arguments)), env=variables, catch_exceptions=False)
    return result.exit_code, result.output


@pytest.fixture
def deaf():
    """The address of a port that is ours, and where nothing listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


def test_status_and_history_ask_the_daemon_directly(tmp_path, deaf):
    sick, well = Dump(tmp_path / "sick").train(6, bad_from=4), Dump(tmp_path / "well")
    for rank in range(4):
        well.train(2 if rank == 2 else 3, rank=rank)
    with Daemon(tmp_path / "state", sick.root, well.root) as daemon:
        daemon.checked(18, "sick")
        until(lambda: daemon.run("well")["verdict"] == "healthy" and daemon.run("well")["checked"]["tensors"] == 33)
        where = ("--web.listen-address", daemon.url.removeprefix("http://"))
        code, text = run("status", *where, http_proxy=f"http://{deaf}", no_proxy="")
        assert code == 0
        assert "CRITICAL: NaN or infinity began in iteration 4 on rank 0, at Exp-op2." in text
        assert "Last good iteration: 3." in text
        assert "rank 2: iteration 1" in text and "ranks 0-1, 3: iteration 2" in text
        assert [run("status", *where, "--exit-code", "--run", name)[0] for name in ("sick", "well", "x")] == [1, 0, 2]
        assert len(json.loads(run("status", "--json", "--url", daemon.url + "/")[1])["runs"]) == 2

        asked = ("history", "fc.w", "--run", "sick", *where)
        assert json.loads(run(*asked, "--json")[1])["runs"][0]["series"][0]["nan"] == [0, 0, 0, 0, 1, 1]
        assert len(run(*asked, "--format", "CSV")[1].splitlines()) == 7
        assert "!!" in run(*asked, "--sparkline")[1]
        assert run(*asked)[1].count("not finite") == 2
        code, text = run("history", "Ezp-op2 & more", "--run", "sick", *where)
        assert code == 2 and "no node is named Ezp-op2 & more (nearest: Exp-op2" in text


def test_tls_with_a_client_certificate_and_a_password(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    for name in ("server", "client"):
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / f"{name}.pem")
    (tmp_path / "web.yml").write_text(
        "tls_server_config: {cert_file: server.pem, key_file: server.pem, client_ca_file: ca.pem,\n"
        "  client_auth_type: RequireAndVerifyClientCert}\n"
        f"basic_auth_users:\n  ann: {bcrypt.hashpw('sé:cret'.encode(), bcrypt.gensalt(4)).decode()}\n"
    )
    with Daemon(tmp_path / "state", tmp_path / "dump", "--web.config.file", tmp_path / "web.yml") as daemon:
        plain = ("status", "--url", daemon.url.removeprefix("https://"))
        trusting = (*plain, "--ca-file", tmp_path / "ca.pem")
        known = (*trusting, "--cert-file", tmp_path / "client.pem", "--user", "ann")
        assert "give an https:// address" in run(*plain)[1]
        assert "see --ca-file" in run("status", "--url", daemon.url)[1]
        assert "--cert-file" in run(*trusting)[1]
        assert "cannot load" in run(*plain, "--ca-file", tmp_path / "web.yml")[1]
        assert "wants a valid login" in run(*known, DUMPWATCH_PASSWORD="wrong")[1]
        assert "UNCHECKED" in run(*known, DUMPWATCH_PASSWORD="sé:cret")[1]


def test_no_daemon_is_one_line(deaf):
    done = dumpwatch("status", "--url", f"http://ann:hush@{deaf}")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert f"no dumpwatch answers at http://{deaf} (Connection refused)" in done.stderr


@pytest.mark.parametrize("address", ["no-port", "127.0.0.1:99999", "file:///x", "http://[", "http://"])
def test_a_bad_address_is_refused_before_connecting(address):
    assert run("status", "--url", address) == (
        2,
        "dumpwatch: --web.listen-address: write HOST:PORT, such as 127.0.0.1:19470, or a URL\n",
    )
