"""A program, which runs in a sandbox: makes a virtual environment at its argument, on top of the one that runs it.

The daemon's Python is read-only in a sandbox, so this is where `setup` can install packages.
"""

import glob
import os
import site
import sys
import sysconfig
import venv


def main(folder: str) -> None:
    venv.create(folder, symlinks=True)
    python = f"{folder}/bin/python"
    packages = sysconfig.get_path("purelib", "venv", {"base": folder})
    wheels = [f"{sysconfig.get_path('stdlib')}/ensurepip/_bundled", "/usr/share/python-wheels"]
    pip = [wheel for place in wheels for wheel in glob.glob(f"{place}/pip-*.whl")][:1]
    with open(f"{packages}/zz_daemon.pth", "w") as file:
        file.writelines(f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
        file.writelines(f"{wheel}\n" for wheel in pip)  # For a Python that has no pip installed.
    # A script such as pytest names its interpreter, and the daemon's would not see what is installed here.
    run_pip = b"import runpy; runpy.run_module('pip', run_name='__main__')\n"
    scripts = {"pip": run_pip, "pip3": run_pip}
    for path in glob.glob(f"{sysconfig.get_path('scripts')}/*"):
        if os.path.isfile(path) and os.access(path, os.R_OK) and os.path.getsize(path) < 4096:
            with open(path, "rb") as file:
                first = file.readline()
                if first.startswith(b"#!") and b"/python" in first:
                    scripts.setdefault(os.path.basename(path), file.read())
    for name, body in scripts.items():
        if not os.path.lexists(path := f"{folder}/bin/{name}"):
            with open(path, "wb") as file:
                file.write(b"#!" + os.fsencode(python) + b"\n" + body)
            os.chmod(path, 0o755)


if __name__ == "__main__":
    main(sys.argv[1])
