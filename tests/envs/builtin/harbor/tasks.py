"""Writes Harbor task folders for tests."""

DOCKERFILE = """FROM debian:bookworm-slim
RUN echo worker:x:1001:1001::/home/worker:/bin/sh >> /etc/passwd && mkdir -p /home/worker && chown 1001 /home/worker
RUN echo judge:x:1002:1002::/home/judge:/bin/sh >> /etc/passwd && mkdir -m 777 /app
WORKDIR /app
ENV FROM_IMAGE=yes
"""


def verdict(condition):
    """A test.sh that gives 1 if the condition holds."""
    return f"#!/bin/bash\nreward=0\n{condition} && reward=1\necho $reward > /logs/verifier/reward.txt\n"


def write_task(folder, toml="", files=None):
    """A task that is solved by making the file `done`. `files` adds or replaces files, and None removes one."""
    offline = '[environment]\nnetwork_mode = "no-network"\n'
    usual = {
        "task.toml": toml.replace("[environment]\n", offline) if "[environment]\n" in toml else f"{toml}\n{offline}",
        "instruction.md": "Make the file done.\n",
        "environment/Dockerfile": DOCKERFILE,
        "tests/test.sh": verdict("[ -f done ]"),
        "solution/solve.sh": "#!/bin/bash\ntouch done\n",
    }
    for name, content in (usual | (files or {})).items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder
