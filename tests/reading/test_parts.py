"""Files that hold more than their author's own text."""

from dipmark_vllm.detect import Document
from dipmark_vllm.reading.parts import with_parts
from dipmark_vllm.reading.record import Part, Record


def test_small_parts_are_pooled_by_kind_and_name_nobody():
    long, short = Document("word " * 200), Document("a few words of a remark")
    pieces = [(Part("comment", name), text) for name, text in (("Ann", long), ("Bo", short), ("Cy", short))]
    pieces.append((Part("quotation", "Di"), short))
    records = list(with_parts(Record("a.docx", Document("The essay.")), pieces))
    assert [record.label().get("part") for record in records] == [
        None,
        "comment by Ann",
        "comment",
        "quotation from Di",
    ]
    assert records[2].text.content == f"{short.content}\n\n{short.content}"
