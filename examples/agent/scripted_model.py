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
    function = {"name": "bash", "arguments": json.dumps({"command": command})}
    call = {"id": f"call_{step}", "type": "function", "function": function}
    return {"role": "assistant", "content": text, "tool_calls": [call]}


async def complete(request):
    choice = {"index": 0, "message": reply(await request.json()), "finish_reason": "tool_calls"}
    return web.json_response({"object": "chat.completion", "choices": [choice]})


if __name__ == "__main__":
    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    web.run_app(app, host="127.0.0.1", port=8000)
