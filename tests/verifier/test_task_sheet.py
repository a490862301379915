"""A class whose essays all stand under a task sheet that the teacher wrote with the model."""

import pickle
import re
import textwrap
from dataclasses import replace

import pytest

from benchmarks.processes import verifier
from dipmark_vllm import DipmarkError
from dipmark_vllm.detect import Document, Exclusion, Passage, Pool
from dipmark_vllm.detect.readings import read
from dipmark_vllm.reading.record import Part, Record
from dipmark_vllm.report import sharing
from dipmark_vllm.verifier.paths import DETECT, PUBLIC_KEYS, REPORT, SUMMARY
from tests.samples import HUMAN, REPLIES, parsed
from tests.verifier.running import client_for

SHEET, OWN, THIRD = (reply["text"] for reply in REPLIES[:3])
ESSAYS = {
    f"{name}.txt": f"{SHEET}\n\n{HUMAN[at : at + 2500]}" for name, at in [("a", 0), ("b", 3000), ("c", 6000)]
}
ESSAYS["c.txt"] += f"\n\n{OWN}"
ESSAYS["d.txt"] = f"{HUMAN[:2500]}\n\n{THIRD}"  # it shares only unmarked wording, with the first


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "sheet.md").write_text(SHEET, "utf-16")
    (tmp_path / "class").mkdir()
    for name, essay in ESSAYS.items():
        (tmp_path / "class" / name).write_text(essay, "utf-8")
    return tmp_path / "class"


def test_every_output_says_on_each_result_that_a_passage_is_shared(run, folder, tmp_path):
    _, out, err = run("detect", "--json", folder, "--html", tmp_path / "r.html")
    assert [each.get("shared_with") for each in parsed(out)] == [2, 2, 2, None]
    assert "in common with another: 3." in err
    assert run("detect", folder)[1].count("in common with 2 other") == 3
    report = (tmp_path / "r.html").read_text("utf-8")
    assert report.count("in common with 2 other") == 6 and "in common with another: 3." in report


def test_the_verifier_compares_a_batch_and_the_rows_of_separate_requests(config_file):
    client = client_for(config_file)
    results = client.post(DETECT, json={"texts": list(ESSAYS.values())}).json()["results"]
    assert [each.get("shared_with") for each in results] == [2, 2, 2, None]
    answers = [client.post(REPORT, files={"file": (name, essay)}).json() for name, essay in ESSAYS.items()]
    sections = [answer["sections"][0] for answer in answers]
    summary = client.post(SUMMARY, json=[section["row"] for section in sections]).text
    targets = re.findall('data-for="(.*?)"', summary)
    assert all(f'id="{target}"' in each["html"] for target, each in zip(targets, sections[:3], strict=True))


def test_sharing_is_found_without_passages_and_in_ids_but_not_within_a_file(detector):
    unlocated = replace(detector.detect(SHEET), passages=[])

    def shared_with(*records, result=unlocated):
        checked = sharing.with_sharing((record, replace(result)) for record in records)
        return [result.shared_with for _, result in checked]

    a, b = (Record(name, Document(ESSAYS[name])) for name in ("a.txt", "b.txt"))
    assert shared_with(a, b) == [1, 1]
    assert shared_with(a, replace(a, part=Part("deleted text"))) == [None, None]
    assert shared_with(*(Record(name, Document(list(range(50)))) for name in "ab")) == [1, 1]
    excluded = detector.detect(Document(ESSAYS["a.txt"], excluded=Exclusion(SHEET))).excluded
    assert shared_with(a, b, result=replace(unlocated, excluded=excluded)) == [None, None]


def test_results_wait_only_so_long_and_survive_an_interruption(detector, monkeypatch):
    monkeypatch.setattr(sharing, "RESULTS_HELD", 2)
    found = replace(detector.detect(SHEET), passages=[Passage(0, len(SHEET))])

    def checked():
        yield from ((Record(str(number), Document(SHEET)), replace(found)) for number in range(5))
        raise KeyboardInterrupt

    counts = []
    with pytest.raises(KeyboardInterrupt):
        counts.extend(result.shared_with for _, result in sharing.with_sharing(checked()))
    assert counts == [2, 3, 4, 4, 4]


@pytest.mark.parametrize("remote", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_excluding_the_sheet_leaves_only_the_pupils_own_marks(run, config, folder, tmp_path, remote):
    command = "detect", folder, "--exclude", tmp_path / "sheet.md", "--json"
    if remote:
        with verifier(config) as service:
            _, out, _ = run(*command, "--server", service.url)
    else:
        _, out, _ = run(*command)
    results = parsed(out)
    assert [each["verdict"] for each in results] == ["not_detected"] * 2 + ["watermarked"] * 2
    assert not any(each["certified_edits"] or "shared_with" in each for each in results)
    assert [len(each["excluded"]["spans"]) for each in results] == [1, 1, 1, 0]
    assert min(passage["start"] for passage in results[2]["passages"]) > len(SHEET)


def test_the_report_shows_what_was_excluded(run, folder, tmp_path):
    _, out, _ = run(
        "detect", folder / "a.txt", "--exclude", tmp_path / "sheet.md", "--html", tmp_path / "r.html"
    )
    assert "No watermark found outside the excluded text" in out and SHEET[:20] in out
    assert (tmp_path / "r.html").read_text("utf-8").count("<s>") == 1


def test_the_match_survives_formatting_and_its_offsets_are_those_of_the_text_as_given(detector):
    exclusion = pickle.loads(pickle.dumps(Exclusion(f"# Task\n\n**{SHEET}**")))
    saved = "\r\n".join(textwrap.wrap(SHEET.replace("'", "’").replace("fi", "ﬁ"), 60))
    before = "\ufeffMy name\r\n\r\n"
    essay = Document(f"{before}{saved}\r\n\r\n{HUMAN[:900]}", excluded=exclusion)
    assert detector.detect(essay.content).verdict == "watermarked"
    result = detector.detect(Pool([Document("Hello.", excluded=exclusion), essay]))
    ((start, end),) = result.excluded.spans
    assert result.verdict == "not_detected"
    assert f"Hello.\n\n{essay.content}"[start:end] == re.search(r"(?s)\w.*\w", saved)[0]
    assert detector.detect(Document(SHEET, excluded=exclusion)).verdict == "too_short"


def test_a_signature_and_verify_show_what_was_excluded(run, config_file, folder, tmp_path):
    client = client_for(config_file)
    upload = {"files": {"file": ("a.txt", ESSAYS["a.txt"])}, "data": {"sign": "true", "exclude": SHEET}}
    (result,) = client.post(DETECT, **upload).json()["results"]
    (tmp_path / "a.jws").write_text(result["signed"])
    (tmp_path / "jwks.json").write_text(client.get(PUBLIC_KEYS).text)
    _, out, _ = run("verify", tmp_path / "a.jws", folder / "a.txt", "--public-keys", tmp_path / "jwks.json")
    assert "not_detected, with warnings" in out and "A mark in them would be missed" in out
    assert result["excluded"]["sha256"] in out and SHEET[:20] in out


def test_what_cannot_be_excluded_is_refused(run, detector, config_file, folder, tmp_path):
    status, out, err = run("detect", folder, "--exclude", tmp_path / "missing.docx")
    assert (status, out) == (2, "") and "missing.docx: cannot read it" in err
    for text, cause in [("Too few words.", "fewer than 6 words"), ("word " * 200_001, "limit")]:
        answer = client_for(config_file).post(DETECT, json={"text": SHEET, "exclude": text})
        assert answer.status_code == 400 and cause in answer.text
    with pytest.raises(DipmarkError, match="token ids"):
        detector.detect(Document([1, 2, 3], excluded=Exclusion(SHEET)))


def test_no_reading_scores_what_another_found_to_be_excluded(detector):
    disguised = SHEET.replace("o", "\u043e")
    bold = [(0, 0, "**"), (30, 30, "**")]
    result = detector.detect(Document(disguised, formatting=bold, excluded=Exclusion(SHEET)))
    assert result.scored_tokens < 5 and result.excluded.length > 0.9 * len(SHEET)
    assert all(
        len(part) < 10
        for (part,) in read(Document(disguised, excluded=Exclusion(SHEET)), 0).readings.values()
    )
