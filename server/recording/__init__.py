"""`serve --record`: which groups are kept, and the thread that writes them."""
