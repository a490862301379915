"""How much of a reply's z-score survives each journey, and how fast large files are read.

python -m benchmarks.journeys

It needs the programs pandoc, soffice and chromium. Each reply is saved in every form, as from a chat that
shows its Markdown as formatting.
"""

import shutil
import subprocess
import textwrap
import zipfile
from collections.abc import Callable, Sequence
from email.message import EmailMessage
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
import typer

from benchmarks.processes import browser_page
from benchmarks.texts import corpus
from benchmarks.timing import detect_command, peak_mib, race
from dipmark_vllm import Detector
from dipmark_vllm.reading.reader import Reader

JOURNEYS = Path(__file__).parents[1] / "tests/data/journeys"

Form = Callable[[Sequence[str], Path], list[Path]]  # saves texts into an empty folder

_LOOK_ALIKES = str.maketrans("aceopxy", "асеорху")
_MENU = "".join(
    f'<li><a href="/{name}">{name}</a></li>' for name in ("Home", "News", "Courses", "About us", "Log in")
)
_PAGE = (
    f"<!doctype html><title>Our blog</title><header><nav><ul>{_MENU}</ul></nav></header><main>{{}}</main>"
    f"<aside><h2>Popular</h2><ul>{_MENU}</ul></aside><footer>We use cookies. All rights reserved.</footer>"
)
_PAGE_CHARACTERS = 3000


def pandoc(text: str, kind: str) -> bytes:
    command = ["pandoc", "--from=commonmark", f"--to={kind}", "--output=-"]
    whole = [] if kind == "html" else ["--standalone"]
    return subprocess.run([*command, *whole], input=text.encode(), capture_output=True, check=True).stdout


def each(suffix: str, save: Callable[[str], bytes | str]) -> Form:
    def form(texts: Sequence[str], folder: Path) -> list[Path]:
        files = [folder / f"{number}.{suffix}" for number in range(len(texts))]
        for file, saved in zip(files, map(save, texts), strict=True):
            file.write_bytes(saved.encode() if isinstance(saved, str) else saved)
        return files

    return form


def exported(suffix: str) -> Form:
    """By LibreOffice, from Word's format."""

    def form(texts: Sequence[str], folder: Path) -> list[Path]:
        files = FORMS["Word, .docx"](texts, folder)
        command = [
            "soffice",
            f"-env:UserInstallation={(folder / 'profile').as_uri()}",
            "--convert-to",
            suffix,
        ]
        subprocess.run([*command, *files], cwd=folder, capture_output=True, check=True)
        return [file.with_suffix(f".{suffix}") for file in files]

    return form


def two_columns(texts: Sequence[str], folder: Path) -> list[Path]:
    with browser_page(shutil.which("chromium")) as page:

        def printed(text: str) -> bytes:
            page.set_content(f'<body style="columns: 2; text-align: justify">{pandoc(text, "html").decode()}')
            return page.pdf()

        return each("pdf", printed)(texts, folder)


def email(text: str, quote: str = "") -> bytes:
    message = EmailMessage()
    message["From"], message["Subject"] = "pupil@example.com", "My essay"
    lines = [quote + part for line in text.split("\n") for part in textwrap.wrap(line, 72) or [""]]
    message.set_content("\n".join(lines), cte="quoted-printable")
    return bytes(message)


FORMS: dict[str, Form] = {
    "Word, .docx": each("docx", partial(pandoc, kind="docx")),
    "Word, .doc": exported("doc"),
    "OpenDocument": exported("odt"),
    "RTF": exported("rtf"),
    "PDF from a word processor": exported("pdf"),
    "E-mail": each("eml", email),
    "Look-alike letters": each("txt", lambda text: text.translate(_LOOK_ALIKES)),
    "Narrow spaces": each("txt", lambda text: text.replace(" ", "\u202f")),
    "Doubled spaces": each("txt", lambda text: text.replace(" ", "  ")),
    "PDF in two columns": two_columns,
    "Quoted e-mail": each("eml", partial(email, quote="> ")),
    "Web page with menus": each("html", lambda text: _PAGE.format(pandoc(text, "html").decode())),
}


def shares(detector: Detector, texts: list[str]) -> None:
    clean = np.array([result.z_score for result in detector.detect_many(texts)])
    print("| Form | Median share of the clean z-score | Lowest | Found |")
    for name, form in FORMS.items():
        with TemporaryDirectory() as scratch:
            records = [next(iter(Reader().read(file))) for file in form(texts, Path(scratch))]
        results = detector.detect_batch([record.text for record in records])
        kept = [result.z_score for result in results] / clean
        found = sum(result.verdict == "watermarked" for result in results)
        print(f"| {name} | {np.median(kept):.2f} | {kept.min():.2f} | {found} of {len(texts)} |", flush=True)


def large_files(config: Path, folder: Path) -> None:
    prose = "".join(
        character for character in corpus("English") if character.isalnum() or character in " ,.\n"
    )
    pages = [prose[at : at + _PAGE_CHARACTERS] for at in range(0, 500 * _PAGE_CHARACTERS, _PAGE_CHARACTERS)]
    essays = FORMS["Word, .docx"](pages[:300], folder)
    files = {}
    for count in (30, 300):
        files[f"A zip of {count} essays"] = folder / f"{count}.zip"
        with zipfile.ZipFile(folder / f"{count}.zip", "w") as archive:
            for essay in essays[:count]:
                archive.write(essay, essay.name)
    for count in (50, 500):
        (folder / f"pages-{count}").mkdir()
        (pdf,) = exported("pdf")(["".join(pages[:count])], folder / f"pages-{count}")
        files |= {f"{count} pages of Word": pdf.with_suffix(".docx"), f"{count} pages of PDF": pdf}
    print("\n| File | Seconds | Peak MiB |")
    for name, file in files.items():
        seconds = race(2, run=partial(detect_command, file, "--config", config))["run"]
        print(f"| {name} | {seconds:.1f} | {peak_mib(file, '--config', config):.0f} |", flush=True)


def main(
    replies: Annotated[Path, typer.Argument(help="Marked replies, as `detect` reads them.")] = JOURNEYS
    / "clean",
    config: Path = JOURNEYS / "key.toml",
) -> None:
    files = sorted(replies.iterdir()) if replies.is_dir() else [replies]
    shares(
        Detector.from_config(config),
        [record.text.content for file in files for record in Reader().read(file)],
    )
    with TemporaryDirectory() as scratch:
        large_files(config, Path(scratch))


if __name__ == "__main__":
    typer.run(main)
