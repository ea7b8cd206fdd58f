"""The table of commands. They hold no logic of their own beyond printing and the exit status."""

from gpucopy.cli.benchmark import benchmark
from gpucopy.cli.checkpoints import checkpoints
from gpucopy.cli.common import Options
from gpucopy.cli.embed import cache, embed
from gpucopy.cli.evaluate import demo, duplicates, evaluate
from gpucopy.cli.launch import joined_job

# The commands that share their work under torchrun or srun, and those that do not.
DISTRIBUTED = {each.__name__: each for each in (evaluate, demo, checkpoints, duplicates, embed)}
SINGLE_PROCESS = {each.__name__: each for each in (benchmark, cache)}


def run(command: str, options: Options) -> int:
    if command in SINGLE_PROCESS:
        return SINGLE_PROCESS[command](options)
    with joined_job(options):
        return DISTRIBUTED[command](options)
