import sys

from northbridge.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["conformance", *sys.argv[1:]]))
