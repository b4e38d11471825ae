import argparse
import sys

from northbridge.errors import NorthbridgeError
from northbridge_conformance import command

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m northbridge_conformance")
    command.add_arguments(parser)
    try:
        sys.exit(command.run(parser.parse_args()))
    except NorthbridgeError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
