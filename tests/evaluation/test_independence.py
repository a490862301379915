import re
from pathlib import Path

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
IMPORT_OF_TESTS = re.compile(r"^\s*(from|import) (tests|pytest)\b", re.MULTILINE)


def test_no_benchmark_imports_the_tests():
    files = list(BENCHMARKS.rglob("*.py"))
    assert files
    assert [file.name for file in files if IMPORT_OF_TESTS.search(file.read_text())] == []
