"""Running an agent program in a sandbox. The proxy that it calls is in `inference.proxy`."""
