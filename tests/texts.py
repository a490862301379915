"""The benchmarks' human texts. A test that needs a corpus is skipped where it is missing."""

from contextlib import contextmanager

from benchmarks import texts, trials
from tests.support import missing


@contextmanager
def _needing_a_corpus():
    try:
        yield
    except texts.MissingCorpus as packages:
        missing(packages)


corpus = _needing_a_corpus()(texts.corpus)
false_alarms = _needing_a_corpus()(trials.false_alarms)
