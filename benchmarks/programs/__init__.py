"""What the benchmarks start as processes of their own. Those named `stock_*` run in verifiers' interpreters."""
