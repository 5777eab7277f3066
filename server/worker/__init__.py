"""A worker, the program of its template, and the launcher that starts that program."""
