"""The real coding agents, what a model would say to each, and a stand-in engine that says it in Qwen's formats."""

import json
import subprocess
from dataclasses import dataclass, field
from itertools import count

from transformers import AutoTokenizer

from rolloutd.clients import Model
from tests.inference.engines import VLLM
from tests.inference.families import build, encode
from tests.shared_data import ROOT

CLAUDE, CODEX, OPENCODE, MINI = "claude-code", "codex", "opencode", "mini-swe-agent"
FILE = "/workspace/a.py"


def installed(name):
    script, folder = (["agent.sh"], "agent") if name == MINI else (["coding_agents.sh", name], name)
    subprocess.run([ROOT / "tests/rigs" / script[0], *script[1:]], check=True)
    return ROOT / ".peers" / folder


def qwen_like_tokenizer(folder):
    """A byte-level stand-in with every special token that the renderers of Qwen3 and Qwen3.5 look for."""
    tokenizer = build(folder)["chatml"]
    tokenizer.add_tokens(["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"], special_tokens=True)
    tokenizer.save_pretrained(folder / "qwen")
    return AutoTokenizer.from_pretrained(str(folder / "qwen"))


@dataclass
class Say:
    text: str = ""
    calls: list = field(default_factory=list)  # (name, arguments)

    def __add__(self, other):
        return Say(self.text + other.text, self.calls + other.calls)

    def written_for(self, renderer):
        blocks = [self.text] * bool(self.text)
        for name, arguments in self.calls:
            if renderer == "qwen3":
                body = json.dumps({"name": name, "arguments": arguments})
            else:
                values = {key: each if isinstance(each, str) else json.dumps(each) for key, each in arguments.items()}
                parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
                body = f"<function={name}>\n{parameters}</function>"
            blocks.append(f"<tool_call>\n{body}\n</tool_call>")
        opening = "<think>\n" if renderer == "qwen3" else ""  # Qwen3.5's prompt opens it.
        return f"{opening}Let me see.\n</think>\n\n" + "\n".join(blocks) + "<|im_end|>"


def use(tool, /, **arguments):
    return Say(calls=[(tool, arguments)])


def shell(agent, command):
    if agent == CODEX:
        return use("exec", input=f"text(await tools.exec_command({{cmd: {json.dumps(command)}}}))")
    return use("Bash" if agent == CLAUDE else "bash", command=command)


def edit(agent, old, new):
    if agent == CLAUDE:
        return use("Edit", file_path=FILE, old_string=old, new_string=new)
    if agent == OPENCODE:
        return use("edit", filePath=FILE, oldString=old, newString=new)
    if agent == CODEX:
        patch = f"*** Begin Patch\n*** Update File: a.py\n@@\n-{old}\n+{new}\n*** End Patch"
        return use("exec", input=f"text(await tools.apply_patch({json.dumps(patch)}))")
    return shell(agent, f"sed -i 's/{old}/{new}/' a.py")


def read(agent):
    own = {CLAUDE: use("Read", file_path=FILE), OPENCODE: use("read", filePath=FILE)}
    return own.get(agent) or shell(agent, "cat a.py")


def done(agent):
    return shell(agent, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT") if agent == MINI else Say("Done.")


def edit_task(agent):
    return [
        Say("I will read it.") + read(agent) + shell(agent, "ls"),
        edit(agent, "x = 1", "x = 3"),
        shell(agent, "cd /workspace && cat a.py"),
        edit(agent, "y = 2", "y = 4"),
        done(agent),
    ]


class QwenEngine(VLLM):
    """`policy` lists the replies, or is a function that is given the prompt's text. Chat calls get "aside"."""

    def __init__(self, tokenizer, renderer, policy, window=262_144):
        super().__init__(tokenizer, (self._reply() for _ in count()), window)
        self.renderer = renderer
        replies = iter(() if callable(policy) else policy)
        self.policy = policy if callable(policy) else lambda _: next(replies)

    @property
    def model(self):
        return Model("policy", self.url, tokens=True, tokenizer=self.tokenizer.name_or_path, renderer=self.renderer)

    @property
    def prompts(self):
        return [self.tokenizer.decode(prompt) for prompt, _ in self.sampled]

    def completions(self, body):
        self._prompt = body["prompt"]
        return super().completions(body)

    def chat(self, body):
        return {"choices": [{"message": {"role": "assistant", "content": "aside"}, "finish_reason": "stop"}]}

    def _reply(self):
        return encode(self.tokenizer, self.policy(self.tokenizer.decode(self._prompt)).written_for(self.renderer))
