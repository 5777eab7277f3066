"""Prepared disks: made once for a machine, kept in a cache, and copied for each sandbox."""
