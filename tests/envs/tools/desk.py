"""An environment with a secret, whose tools fail, leak, draw and stop. A task's prompt says who offers them."""

import base64
import logging
import os
import sys
from urllib.parse import quote

from rolloutd.envs import Env, Failure, Rollout, Task, ToolError, ToolServer, reward

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)

# It makes the calls that it is given over MCP, and tells the model their results and its own key.
AGENT = """
import json, os, sys, urllib.request
def post(url, body):
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
    headers["Accept"] = "application/json, text/event-stream"
    return json.load(urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)))
messages = [{"role": "user", "content": "my key is " + os.environ["KEY"]}]
while True:
    reply = post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", {"messages": messages})["choices"][0]["message"]
    if not (calls := reply.get("tool_calls")):
        break
    params = {"name": calls[0]["function"]["name"], "arguments": {}}
    result = post(os.environ["ROLLOUTD_MCP_URL"], {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    messages += [reply, {"role": "tool", "tool_call_id": calls[0]["id"], "content": json.dumps(result)}]
"""


class Tools:
    def down(self):
        raise Failure(f"the search service refused {os.environ['DESK_KEY']}", retryable=True)

    def buggy(self):
        key = os.environ["DESK_KEY"]
        print("using", key, flush=True)
        logging.getLogger("library").error("using %r", key)
        raise ConnectionError(f"no answer from /search?key={quote(key)} with {key}")

    def refuse(self):
        raise ToolError("not now")

    def leak(self):
        return {"key": os.environ["DESK_KEY"]}

    def draw(self):
        return ["a dot", PNG]


def submit(r: Rollout):
    r.stop()
    r.info["submitted"] = True


def sdk_server():
    from mcp.server import MCPServer

    server, tools = MCPServer("desk"), Tools()
    for tool in (tools.down, tools.buggy):
        server.add_tool(tool)
    return server


SERVERS = {"server": ToolServer(Tools), "sdk": ToolServer(sdk_server)}


class Desk(Env[Task]):
    required_secrets = ["DESK_KEY"]

    def tasks(self):
        return [Task(prompt="function")]

    async def rollout(self, task, r):
        r.info["settings"] = {"keys": [os.environ["DESK_KEY"].encode()]}
        own = Tools()
        tools = (
            [SERVERS[task.prompt]] if task.prompt in SERVERS else [own.down, own.buggy, own.refuse, own.leak, own.draw]
        )
        if task.prompt == "agent":
            await r.run_agent(
                [sys.executable, "-c", AGENT], tools=[*tools, submit], env={"KEY": os.environ["DESK_KEY"]}
            )
        else:
            await r.chat(tools=[*tools, submit]).send(task.prompt)

    @reward
    def one(self) -> float:
        return 1.0


if __name__ == "__main__":
    print("starting with", os.environ["DESK_KEY"], file=sys.stderr, flush=True)
    sdk_server().run()
