"""Which module takes a document apart. Each is imported on demand, as its library is slow to load."""

from dipmark_vllm.reading.sources import COMPOUND_SIGNATURE, Source


def source_of(data: bytes, is_html: bool) -> Source:
    if is_html:
        from dipmark_vllm.reading.sources.web import web_source

        return web_source(data)
    if data.startswith(b"PK"):
        from dipmark_vllm.reading.sources.packages import package_source

        return package_source(data)
    if data.startswith(COMPOUND_SIGNATURE):
        from dipmark_vllm.reading.sources.compound import compound_source

        return compound_source(data)
    if data.startswith(b"{\\rtf"):
        from dipmark_vllm.reading.sources.rtf import rtf_source

        return rtf_source(data)
    from dipmark_vllm.reading.sources.pdf import pdf_source

    return pdf_source(data)
