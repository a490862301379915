"""Results for people and other programs: the HTTP service, its client, the page, the report, signing."""
