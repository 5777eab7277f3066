"""What runs in a template and its workers. The broker imports only `spec`."""
