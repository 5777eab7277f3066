"""Tools: functions, stateful servers and MCP."""
