"""The table of commands. They hold no logic of their own beyond printing and the exit status."""

from gpucopy.cli.benchmark import benchmark
from gpucopy.cli.checkpoints import checkpoints
from gpucopy.cli.common import Options
from gpucopy.cli.embed import cache, embed
from gpucopy.cli.evaluate import demo, duplicates, evaluate
from gpucopy.cli.launch import joined_job


def run(command: str, options: Options) -> int:
    shared = {each.__name__: each for each in (evaluate, demo, checkpoints, duplicates, embed)}
    if command not in shared:
        return {"benchmark": benchmark, "cache": cache}[command](options)
    with joined_job(options):
        return shared[command](options)
