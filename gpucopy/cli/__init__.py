"""The `gpucopy` command."""

import shlex
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from gpucopy.cli.parser import parse
from gpucopy.errors import GpucopyError

ERROR, INTERRUPTED = 2, 130  # 1 is for --fail-above


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        command, options = parse(arguments)
        options["command_line"] = shlex.join(["gpucopy", *arguments])
        from gpucopy.cli import commands  # only now: it imports torch

        sys.path.append(str(Path.cwd()))  # for the import paths of the user's own models
        return commands.run(command, options)
    except (GpucopyError, OSError) as error:
        print(f"gpucopy: error: {error}", file=sys.stderr)
        return ERROR
    except Exception:  # left to Python, it would exit with 1 and read as "copying"
        traceback.print_exc()
        return ERROR
    except KeyboardInterrupt:
        return INTERRUPTED
