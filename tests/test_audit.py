import gzip
import resource
import signal

import pytest

from dipmark_vllm import DipmarkError
from dipmark_vllm.audit.log import AuditLog, AuditRecord
from tests.samples import parsed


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
