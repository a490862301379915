import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.samples import HUMAN, MARKED

PAGE = Path(__file__).parents[2] / "docs" / "python.md"


@pytest.mark.slow
def test_the_documented_ray_recipe(config, detector, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    texts = [MARKED, HUMAN[:2000], None]
    (tmp_path / "corpus").mkdir()
    for part in range(4):
        ids = range(30 * part, 30 * part + 30)
        pq.write_table(pa.table({"id": ids, "text": texts * 10}), tmp_path / "corpus" / f"{part}.parquet")
    (tmp_path / "scan.py").write_text(
        re.search(r'```python\n("""python scan.*?)```', PAGE.read_text("utf-8"), re.DOTALL)[1]
    )
    loopback_only = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ADDRESS": "local",
    }
    # Without this file Ray asks cloud metadata addresses where it runs, even with usage statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {**os.environ, **loopback_only, "HOME": str(tmp_path), "DIPMARK_CONFIG": str(config)}
    environment["RAY_worker_niceness"] = "0"  # or a busy machine starves the workers
    command = [sys.executable, "scan.py", "corpus", "verdicts"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    rows = pq.read_table(tmp_path / "verdicts").sort_by("id").to_pylist()
    assert [row["verdict"] for row in rows] == ["watermarked", "not_detected", "error"] * 40
    assert rows[117]["log10_p"] == detector.detect(MARKED).log10_p
