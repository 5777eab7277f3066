"""An agent on the standard library, for either side's proxy. Usage: TURNS [tools] [stream]"""

import http.client
import json
import os
import sys
from typing import Any
from urllib.parse import urlsplit

from long_work import TOOLS, passage


def joined(stream: bytes) -> dict[str, Any]:
    chunks = [json.loads(line[5:]) for line in stream.splitlines() if line.startswith(b"data: {")]
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks if chunk["choices"]]
    calls = [call for delta in deltas for call in delta.get("tool_calls") or ()]
    calls = [{name: call[name] for name in ("id", "type", "function")} for call in calls]
    return {
        "role": "assistant",
        "content": "".join(delta.get("content") or "" for delta in deltas),
        "tool_calls": calls,
    }


def main(turns: int, tools: bool, stream: bool) -> None:
    url = urlsplit(os.environ["OPENAI_BASE_URL"])
    proxy = http.client.HTTPConnection(url.netloc)
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "Content-Type": "application/json"}
    messages: list[Any] = [{"role": "user", "content": "Begin."}]
    for turn in range(turns):
        body = {"model": "policy", "messages": messages, "stream": stream} | ({"tools": TOOLS} if tools else {})
        proxy.request("POST", f"{url.path}/chat/completions", json.dumps(body).encode(), headers)
        answer = proxy.getresponse().read()
        messages.append(reply := joined(answer) if stream else json.loads(answer)["choices"][0]["message"])
        result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"]} if tools else {"role": "user"}
        messages.append(result | {"content": passage(turn)})


if __name__ == "__main__":
    main(int(sys.argv[1]), "tools" in sys.argv, "stream" in sys.argv)
