"""An environment whose task says what to do in a sandbox."""

from rolloutd.envs import Env, Task, reward

AGENT = """
import json, os, sys, urllib.request
body = json.dumps({"model": "any", "messages": [{"role": "user", "content": sys.stdin.read()}]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
urllib.request.urlopen(urllib.request.Request(url, body, headers)).read()
"""


class Errand(Task):
    command: str | None = None  # None runs an agent.


class Errands(Env[Errand]):
    def tasks(self):
        return [Errand(prompt="hello")]

    async def rollout(self, task, r):
        if task.command is None:
            await r.run_agent(["python3", "-c", AGENT])
            return
        async with r.sandbox() as box:
            await box.run(task.command)

    @reward
    def done(self, task, trace):
        return 1.0
