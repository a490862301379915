import json

import pytest
from starlette.datastructures import Headers

from dipmark_vllm.keys.access import digest_of, names_by_digest
from dipmark_vllm.keys.config import KeyConfig
from dipmark_vllm.keys.holders import renew, revoke
from dipmark_vllm.plugin.front.access import Access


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


def test_a_probes_key_outlasts_a_renewal_and_not_a_revocation(path, run):
    def command(*words):
        return run("tenants", *words, "acme", "--config", path)[1].strip()

    def kinds(*api_keys):
        config = KeyConfig.load(path)
        senders = [Access([]).identify(Headers({"X-Api-Key": key}), config) for key in api_keys]
        return [None if each.refusal else (each.tenant, each.is_probe) for each in senders]

    as_client, as_probe = ("acme", False), ("acme", True)
    client, first, second = command("add"), command("probe"), command("probe", "--keep-old")
    assert kinds(client, first, second) == [as_client, as_probe, as_probe]
    third, renewed = command("probe"), command("renew")
    assert kinds(client, first, second, third, renewed) == [None, None, None, as_probe, as_client]
    command("revoke")
    assert command("probe") == ""
    assert kinds(third, command("renew")) == [None, as_client]
