"""`northbridge serve`."""

import argparse

from northbridge.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_serve_flags(parser)


def run(args: argparse.Namespace) -> int:
    engine_config, server_config = flags.configs(flags.given_settings(args))

    from northbridge.server.run import serve

    return serve(engine_config, server_config)
