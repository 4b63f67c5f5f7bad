"""The command line of `pmetal serve`."""

import contextlib
import sys

import click

from pmetal.cli.options import print_json, settings_command
from pmetal.config.commands import ServeSettings
from pmetal.reporting.text import inert
from pmetal.server import require_http


@settings_command(ServeSettings)
def serve(settings: ServeSettings, as_json: bool) -> None:
    """Serve a model on an OpenAI-compatible endpoint, until it is interrupted.

    It prints the address once it is ready. The sampling flags are defaults for requests.
    """
    require_http("pmetal serve")
    with contextlib.ExitStack() as stack:
        with contextlib.redirect_stdout(sys.stderr):  # keeps libraries' prints out of the result
            from pmetal.commands.serve import serving

            url, async_engine = stack.enter_context(serving(settings))
        if as_json:
            print_json({"url": url, "model": settings.model})
        else:
            click.echo(inert(f"Serving {settings.model} at {url}"))
        while True:
            async_engine.work()
