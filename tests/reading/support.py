from io import BytesIO
from zipfile import ZIP_DEFLATED, ZipFile

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.reading.reader import Reader


def read(name, data, **options):
    return list(Reader(**options).read_bytes(data.encode() if isinstance(data, str) else data, name))


def contents(records):
    return [
        DipmarkError if isinstance(record.text, DipmarkError) else record.text.content for record in records
    ]


def errors(records):
    return [str(record.text) for record in records if isinstance(record.text, DipmarkError)]


def zipped(files):
    file = BytesIO()
    with ZipFile(file, "w", ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()
