import json

import pytest

from dipmark_vllm.keys.access import digest_of, names_by_digest
from dipmark_vllm.keys.config import KeyConfig
from dipmark_vllm.keys.holders import renew, revoke


@pytest.mark.parametrize("section", ["tenants", "analysts"])
def test_a_revocation_is_recorded_and_listed_and_its_api_key_never_returns(path, run, section):
    def command(*words):
        status, out, _ = run(section, *words, "--config", path)
        assert status == 0
        return out.strip()

    def holders():
        return getattr(KeyConfig.load(path), section)

    first = command("add", "ada")
    command("revoke", "ada")
    assert holders()["ada"].revoked and names_by_digest(holders()) == {digest_of(first): "ada"}
    assert json.loads(command("list", "--json")).items() >= {"state": "revoked", "api_keys": 0}.items()
    assert "revoked" in command("list")
    second = command("renew", "ada", "--keep-old")
    assert holders()["ada"].api_key_sha256 == [digest_of(second)]
    assert "revoked" not in path.read_text() + command("list")


@pytest.mark.parametrize(
    "table",
    [
        "[tenants.acme]  # ours",
        "[tenants.acme]  # ours\nrevoked = false\n",
        "[tenants]\nacme = {policy = 'always'}  # ours\n",
        "[tenants]\nacme.policy = 'always'  # ours\n",
        "[tenants.acme]  # ours\npolicy = '''\nalways'''\n",
    ],
)
def test_a_hand_written_table_is_revoked_and_renewed(path, table):
    path.write_text(path.read_text() + table)
    for _ in range(2):
        revoke(path, "tenants", "acme")
        assert KeyConfig.load(path).tenants["acme"].revoked
    renew(path, "tenants", "acme", keep_old=False)
    assert not KeyConfig.load(path).tenants["acme"].revoked
    assert "# ours" in path.read_text()
