"""MCP, on the official SDK: using a server's tools, and offering tools to an agent."""
