"""Views of results: the page, the terminal, JSON and CSV. Nothing is computed here."""
