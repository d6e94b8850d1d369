"""One module for each group of pages, with its JSON and its downloads."""
