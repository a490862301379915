import gzip
import resource
import signal

import pytest

from dipmark_vllm import DipmarkError
from dipmark_vllm.audit.log import AuditLog, AuditRecord
from tests.samples import DATA, parsed


def record(day=1, tenant="acme", outcome="marked", tokens=300, detected=True):
    time = f"2027-01-0{day}T12:00:00.000Z"
    return AuditRecord(time, "id", 0, tenant, "model", outcome, "policy", "main", tokens, -9.0, detected)


def test_sums_are_by_day_and_tenant_over_long_replies(tmp_path, run):
    log = tmp_path / "audit.jsonl"
    weak, opted_out = record(detected=False), record(outcome="opted_out", detected=False)
    AuditLog(log).append([record(), record(), weak, opted_out, record(tokens=200, detected=False)])
    (tmp_path / "old.gz").write_bytes(gzip.compress(log.read_bytes()))
    log.unlink()
    AuditLog(log).append([record(tenant=None), record(day=2, tokens=5)])

    rows = parsed(run("audit", "--json", log, tmp_path / "old.gz")[1])
    assert [(row["day"][-1], row["tenant"], row["marked_share"], row["detected_share"]) for row in rows] == [
        ("1", None, 1, 1),
        ("1", "acme", 0.75, 0.5),
        ("2", "acme", None, None),
    ]


def test_a_write_that_is_cut_short_costs_no_later_record(tmp_path, run):
    log = AuditLog(tmp_path / "audit.jsonl")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]))
    try:
        lost, _ = log.append([record()] * 3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    log.append([record()])
    status, out, err = run("audit", "--json", tmp_path / "audit.jsonl")
    assert (lost, status, parsed(out)[0]["long_replies"]) == (2, 2, 2) and "line 2" in err


def test_another_kind_of_file_is_never_appended_to(config_file):
    with pytest.raises(DipmarkError, match="not an audit log"):
        AuditLog(config_file)


@pytest.mark.parametrize("start", [b"{", b'{"ti', b'{"t\n{"tim', b'{"time":"2027-', bytes(300)])
def test_a_log_whose_first_write_was_cut_opens_at_every_later_start(tmp_path, run, start):
    log = tmp_path / "audit.jsonl"
    log.write_bytes(start)
    for _ in range(2):
        AuditLog(log).append([record()])
    assert parsed(run("audit", "--json", log)[1])[0]["replies"] == 2


@pytest.mark.parametrize("contents", ['{\n  "time": 1\n}', "\n\nformat = 1"])
def test_a_file_that_begins_like_a_cut_write_is_still_told_apart(tmp_path, contents):
    (tmp_path / "other").write_text(contents)
    with pytest.raises(DipmarkError, match="not an audit log"):
        AuditLog(tmp_path / "other")


@pytest.mark.parametrize("damage", [lambda whole: whole[:-20], lambda whole: whole[:10] + b"\xff" * 50])
def test_a_damaged_gz_is_named_and_the_other_logs_still_count(tmp_path, run, damage):
    log, packed = tmp_path / "audit.jsonl", tmp_path / "audit.jsonl.1.gz"
    AuditLog(log).append([record(day=2)])
    packed.write_bytes(damage(gzip.compress(log.read_bytes().replace(b"-02T", b"-01T") * 1000)))
    status, out, err = run("audit", "--json", packed, log)
    assert (status, parsed(out)[-1]["day"]) == (2, "2027-01-02") and "audit.jsonl.1.gz is damaged" in err


def test_a_period_has_totals_by_tokens_without_probes_or_the_servers_scoring(tmp_path, run):
    log = tmp_path / "audit.jsonl"
    clients = [
        *(record(day, tokens=50) for day in (1, 2, 3, 4)),
        record(2, tokens=100, detected=False),
        record(3, "bolt", "opted_out", 199, detected=False),
        record(3, "bolt", "scoring", 1, detected=False),  # any client can ask for that
        record(3, "bolt", "refused", 0, detected=False),
    ]
    others = [record(2)._replace(traffic="probe"), record(2, None, "scoring", 1)._replace(traffic="server")]
    AuditLog(log).append(clients + others)
    week = ["audit", log, log.parent / "." / log.name, "--since", "2027-01-02", "--until", "2027-01-03"]

    rows = {(row["traffic"], row["tenant"]): row for row in parsed(run(*week, "--totals", "--json")[1])}
    expected = {"replies": 5, "refused": 1, "detected_token_share": 0.25, "marked_token_share": 0.5}
    assert rows["client", "(all)"].items() >= expected.items()
    assert (rows["probe", "acme"]["tokens"], rows["server", "(all)"]["tokens"]) == (300, 1)
    shown = [" ".join(line.split()) for line in run(*week)[1].splitlines()]
    assert shown.index("total (all) 5 1 400 25.0% 50.0%") < shown.index("Probes")


def test_a_time_ends_a_period_before_it_and_may_have_an_offset(tmp_path, run):
    log = tmp_path / "audit.jsonl"
    AuditLog(log).append([record(1), record(2), record(3)])
    out = run("audit", log, "--json", "--since", "2027-01-01T14:00+02:00", "--until", "2027-01-03T12:00")[1]
    assert [row["day"] for row in parsed(out)] == ["2027-01-01", "2027-01-02"]
    assert "such as 2027-01-04" in run("audit", log, "--since", "last week")[2]
    assert "before" in run("audit", log, "--since", "2027-01-03", "--until", "2027-01-02")[2]


def test_a_log_of_an_earlier_release_is_summed_and_continued(tmp_path, run):
    log = tmp_path / "audit.jsonl"
    log.write_bytes((DATA / "audit" / "0.2.0.jsonl").read_bytes())
    AuditLog(log).append([record(4, tokens=100)])
    status, out, _ = run("audit", "--json", log)
    rows = [(row["traffic"], row["tenant"], row["detected_token_share"]) for row in parsed(out)]
    assert (status, rows) == (0, [("client", None, None), ("client", "acme", 0.8), ("server", None, 0)])


@pytest.mark.slow
def test_neither_a_clients_id_nor_a_tokenizers_error_costs_a_line(tmp_path, config, run):
    from dipmark_vllm.keys.config import KeyConfig
    from dipmark_vllm.keys.keyring import Keyring
    from dipmark_vllm.plugin.deciding.decision import Decision, Outcome
    from dipmark_vllm.plugin.front.recorder import Entry, Recorder

    log, keyring = tmp_path / "audit.jsonl", Keyring.select(KeyConfig.load(config))
    recorder = Recorder(AuditLog(log), keyring, lambda replies: [{1: ""}[ids[0]] for ids in replies])
    recorder.finish(
        Entry("\ud800", None, "model", Decision(Outcome.OPTED_OUT, "policy"), keyring), {0: [1], 1: [2]}
    )
    recorder.close()
    assert [line["fingerprints"] for line in parsed(log.read_text())] == ["", None]
    assert parsed(run("audit", "--json", log)[1])[0]["replies"] == 2
