"""How much watermark a server's replies can carry, measured on replies that it marks."""
