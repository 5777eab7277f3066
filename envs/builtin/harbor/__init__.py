"""Serves Harbor task folders. docs/harbor.md is the manual."""
