"""A stand-in for a model, which knows the repair by heart. It serves http://127.0.0.1:8000/v1."""

import json

from aiohttp import web

FIX = "    return (ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2"
STEPS = [
    ("I will read the code.", "cat stats.py"),
    ("It takes the upper middle value, not the mean of both.", f"sed -i '$ c\\{FIX}' stats.py"),
    ("Now to try it.", "python3 -c 'from stats import median; print(median([1, 2]))'"),
    ("That is right.", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"),
]


def reply(body):
    step = sum(message["role"] == "assistant" for message in body["messages"])
    text, command = STEPS[min(step, len(STEPS) - 1)]
    tools = {tool["function"]["name"] for tool in body["tools"]}
    if step >= len(STEPS) - 1 and len(tools) > 1:  # Only mini-swe-agent, with its one tool, ends by a command.
        return {"role": "assistant", "content": text}
    if "exec" in tools:  # Codex runs JavaScript.
        name, arguments = "exec", {"input": f"text(await tools.exec_command({json.dumps({'cmd': command})}))"}
    else:
        name, arguments = "Bash" if "Bash" in tools else "bash", {"command": command}
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"id": f"call_{step}", "type": "function", "function": function}
    return {"role": "assistant", "content": text, "tool_calls": [call]}


async def complete(request):
    message = reply(await request.json())
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    return web.json_response({"object": "chat.completion", "choices": [choice]})


if __name__ == "__main__":
    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    web.run_app(app, host="127.0.0.1", port=8000)
