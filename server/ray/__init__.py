"""The launcher that places workers on a Ray cluster."""
