"""Views of a results file, for the terminal and for the browser."""
