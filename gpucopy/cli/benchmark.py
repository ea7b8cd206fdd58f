"""The command `benchmark`."""

from gpucopy.bench.options import Study
from gpucopy.cli.common import Options, from_options, say, writable
from gpucopy.errors import InputError
from gpucopy.settings import Settings


def benchmark(options: Options) -> int:
    from gpucopy.bench.harness import run_study

    if options["quick"]:
        if unknown := options["when_quick"].keys() - options.keys():
            raise InputError(f"when_quick sets {unknown.pop()!r}, which is not an option")
        options = options | options["when_quick"]
    out = writable(options["out"])
    results = run_study(from_options(Study, options), options["backbone"], from_options(Settings, options), out)
    say(f"{results}\nOpen {out / 'index.html'} to see the plots.".lstrip("\n"))
    return 0
