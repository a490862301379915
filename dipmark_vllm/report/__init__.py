"""A result as people read it: the words and the HTML that the terminal and the verifier share."""
