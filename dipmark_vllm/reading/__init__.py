"""Files and streams to texts: records, documents and saved replies."""
